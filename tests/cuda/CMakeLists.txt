if(NOT HANDSPUN_HAS_CUDA)
  return()
endif()

handspun_test_program(cuda_test handspun_cuda handspun_op_suite)

# cuda_test(NAME FILTER [SIMULATOR OPTION]...): with options it always runs in the simulator, and else on a card if
# there is one.
function(cuda_test name filter)
  set(runner ${CMAKE_CURRENT_SOURCE_DIR}/with-gpu)
  if(ARGN)
    set(runner ${PROJECT_SOURCE_DIR}/tools/gpusim/run ${ARGN})
  endif()
  add_test(NAME ${name} COMMAND ${runner} $<TARGET_FILE:cuda_test> --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT HANDSPUN_BUILD=${PROJECT_BINARY_DIR})
endfunction()

cuda_test(cuda_device "Cuda*")
cuda_test(cuda_ops_bf16 "*/bf16")
cuda_test(cuda_ops_fp32 "*/fp32-*Large*")
cuda_test(cuda_ops_fp8 "*/fp8*")
cuda_test(cuda_ops_no_fusion "*Linear*/no_fusion:*Attention*/no_fusion:*Rotations*/no_fusion:*HeadLoss*/no_fusion:*GatedEmbedding*/no_fusion-*Large*")
cuda_test(cuda_ops_plain "*/plain-*Large*:*Attention*:*Linear*")
cuda_test(cuda_ops_epilogues_rtx4070 "*Linear*/epilogues:*Epilogue*/epilogues:CudaEpilogues*-*Large*" --card rtx4070)
cuda_test(cuda_ops_epilogues_h100 "*Linear*/epilogues:*Epilogue*/epilogues:CudaEpilogues*-*Large*" --card h100)
cuda_test(cuda_ops_h100 "*/bf16-*Large*" --card h100)
# With two SMs, a persistent block gets several jobs.
cuda_test(cuda_ops_flash_wgmma "*Attention*/bf16" --card h100 --sms 2 env HANDSPUN_CUDA_USE=flash_wgmma)
set_tests_properties(cuda_ops_flash_wgmma PROPERTIES FAIL_REGULAR_EXPRESSION "map that is not aligned")
cuda_test(cuda_ops_wgmma_epilogues "*LinearLayersMatch?*/bf16:*Epilogue*/bf16:*HeadLoss*/bf16" --card h100 --sms 2
          env HANDSPUN_CUDA_USE=all)
cuda_test(cuda_ops_no_algorithm "*Matmul*/bf16:*Linear*/bf16:*LinearLayers*/epilogues-*Large*" --no-algorithm)
