handspun_library(handspun_reference host_device.cpp reference/*.cpp)
target_link_libraries(handspun_reference PUBLIC handspun_ops)

handspun_library(handspun_cpu backend*.cpp team.cpp)
target_link_libraries(handspun_cpu PUBLIC handspun_reference PRIVATE OpenMP::OpenMP_CXX)

# handspun_kernels(ISA FLAG...): one build of the kernels, in the namespace handspun::ISA. They are optimised in every
# build type, since a register tile that is not unrolled makes the tests ten times slower.
function(handspun_kernels isa)
  add_library(handspun_kernels_${isa} STATIC kernels/kernels.cpp)
  target_compile_definitions(handspun_kernels_${isa} PRIVATE HANDSPUN_ISA=${isa})
  target_compile_options(handspun_kernels_${isa} PRIVATE ${ARGN}
                         -O2 -fno-tree-slp-vectorize -ffp-contract=fast -fno-math-errno -fno-exceptions)
  target_link_libraries(handspun_cpu PRIVATE handspun_kernels_${isa})
endfunction()

handspun_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  handspun_kernels(avx2 -mavx2 -mfma -falign-loops=64)  # the micro-kernel's loop then spans four cache lines, not five
  handspun_kernels(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mavx512bf16 -mfma)
endif()

if(HANDSPUN_HAS_MPI)
  handspun_library(handspun_mpi mpi_communicator.cpp mpi_stream.cpp)
  target_link_libraries(handspun_mpi PUBLIC handspun_ops PRIVATE MPI::MPI_CXX OpenMP::OpenMP_CXX)
  target_compile_definitions(handspun_mpi INTERFACE HANDSPUN_MPIRUN="${MPIEXEC_EXECUTABLE}")
endif()
