#include "train/run/progress.h"

#include <fmt/format.h>

#include <cmath>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "train/memory_plan.h"
#include "train/run/devices.h"
#include "train/run/launcher.h"

namespace handspun {
namespace {

constexpr double kManyEpochs = 4.5;  // repeated data is nearly as good as new for about four epochs
constexpr double kClearlyWorse = 1.02;
constexpr double kSmallestRise = 0.01;  // near a loss of 0, 2% is only noise
constexpr double kMuchWorse = 2;

}  // namespace

ProgressLog::ProgressLog(const Job& job, Device& device, Peak peak, const fs::path& run, int64_t step)
    : job_(job),
      peak_(std::move(peak)),
      simulated_(device.info().simulated),
      first_step_(step + 1),
      flops_per_token_(flops_per_token(job.model, std::llround(job.mixture->mean_length()))),
      windows_(job.mixture->windows()),
      tokens_(tokens_in_steps(1, step)),
      metrics_(run, step),
      energy_({.ranks = job.settings.ranks, .watts = job.settings.watts}, device.info()) {
  metrics_.describe(
      {job.model.describe(), describe(device), job.data_fingerprint(), peak_.flops, peak_.source, energy_.source()});
  introduce(device);
}

ProgressLog::~ProgressLog() { log::live_line(""); }

void ProgressLog::introduce(Device& device) const {
  const Settings& s = job_.settings;
  const double epochs = 1.0 * s.steps * s.batch / windows_;
  log::info("model      {}: {} parameters", job_.model.describe(), with_commas(count_parameters(job_.model)));
  if (job_.model.lora_rank > 0) log::info("lora       {}", job_.describe_lora());
  introduce_data();
  log::info("steps      {}, each of {} {} {} tokens, {} at a time",
            s.minutes > 0 ? fmt::format("for {} minutes", s.minutes)
                          : fmt::format("{} ({:.3g} epochs)", with_commas(s.steps), epochs),
            s.batch, job_.conversations ? "conversations of up to" : "sequences of", job_.sequence_length(),
            s.micro_batch);
  log::info("optimizer  {}, lr {:.3g} to {:.3g} ({}) after {} steps of warm-up, weight decay {:.3g}, clip {}",
            s.text_of(s.optimizer), s.lr, s.schedule == Decay::constant ? s.lr : s.min_lr, s.text_of(s.schedule),
            s.warmup, s.weight_decay, s.clip);
  log::info("device     {}; {} of memory", describe(device), human_bytes(bytes_needed(device, device.memory().used())));
  if (s.ranks > 1) log::info("ranks      {}, each with a device and memory as above", s.ranks);
  if (const Split split{.size = static_cast<int>(s.ranks), .speeds = speeds_of_ranks(s.shares, s.ranks)};
      !split.speeds.empty()) {
    log::info("shares     {} of each batch of {}", fmt::join(split.deal(s.batch), " + "), s.batch);
  }
  if (peak_.flops > 0) log::info("peak       {:.0f} GFLOP/s: {}", peak_.flops / 1e9, peak_.source);
  if (!energy_.source().empty()) log::info("energy     {}", energy_.source());
  introduce_sources();
}

void ProgressLog::introduce_data() const {
  const std::string tokenizer = job_.tokenizer ? job_.tokenizer->description() : "none";
  if (!job_.conversations) {
    log::info("data       {} tokens, and {} to validate on; tokenizer: {}", with_commas(job_.training->size()),
              with_commas(job_.validation ? job_.validation->size() : 0), tokenizer);
    return;
  }
  int64_t held_out = 0;
  for (const ValidationSource& source : job_.validation_sources) held_out += source.conversations.value().size();
  const Conversations::Totals& totals = job_.conversations->totals();
  log::info("data       {} conversations ({} tokens, {} scored), and {} to validate on; tokenizer: {}",
            with_commas(job_.conversations->size()), with_commas(totals.tokens), with_commas(totals.scored),
            with_commas(held_out), tokenizer);
}

// Without padding. The steps are counted from 1, and `last` is among them.
int64_t ProgressLog::tokens_in_steps(int64_t first, int64_t last) const {
  const Settings& s = job_.settings;
  if (!job_.conversations) return (last - first + 1) * s.tokens_per_step();
  int64_t tokens = 0;
  for (int64_t position = (first - 1) * s.batch; position < last * s.batch; ++position) {
    tokens += job_.mixture->length_at(position);
  }
  return tokens;
}

void ProgressLog::introduce_sources() const {
  const Settings& s = job_.settings;
  for (size_t i = 0; i < job_.mixture->sources().size(); ++i) {
    const auto& [name, loader, share] = job_.mixture->sources()[i];
    const double per_step = job_.mixture->share_of_sequences(i) * s.batch;
    const double epochs = per_step * s.steps / loader.windows();
    if (!name.empty()) {
      const std::string length = s.minutes > 0 ? fmt::format("an epoch every {:.0f} steps", loader.windows() / per_step)
                                               : fmt::format("{:.3g} epochs", epochs);
      log::info("mix        {:.3g}% from {}: {}", 100 * share, name, length);
    }
    if (epochs <= kManyEpochs) continue;
    log::warn(
        "this run repeats {} {:.0f} times, so the model may learn it by heart. More data or fewer steps would help.",
        name.empty() ? "its data" : name, epochs);
  }
}

void ProgressLog::within_step(int64_t step, double share_done) {
  if (since_line_.seconds() < 1) return;
  energy_.joules();  // a long step could outlast a counter
  log::live_line(fmt::format("{}{}step {}: {:.0f}% done", line_, line_.empty() ? "" : " | ", step, 100 * share_done));
}

std::string ProgressLog::speed_text(const StepMetrics& metrics) const {
  if (simulated_) return "simulated GPU: no speed";
  const double waiting = metrics.network_ms / metrics.step_ms;
  return fmt::format(
      "{} tok/s | {} of peak{}", with_commas(std::llround(metrics.tok_per_s)),
      peak_.flops > 0 ? fmt::format("{:.0f}%", 100 * metrics.mfu) : "n/a",
      job_.settings.ranks > 1 && waiting >= 0 ? fmt::format(" | {:.0f}% waiting on ranks", 100 * waiting) : "");
}

void ProgressLog::step_done(int64_t step, const StepResult& result, double lr, double step_seconds,
                            double total_seconds) {
  const Settings& s = job_.settings;
  const int64_t tokens = tokens_in_steps(step, step);
  tokens_ += tokens;
  real_tokens_ += result.real_tokens;
  positions_ += result.positions;
  const double speed = tokens / step_seconds;
  const double skipped_flops = 1.0 * (tokens - result.scored_tokens) * head_flops_per_token(job_.model);
  const double flops = 1.0 * tokens * flops_per_token_ - skipped_flops;
  const StepMetrics metrics{step,
                            result.loss,
                            result.gradient_norm,
                            lr,
                            tokens_,
                            1e3 * step_seconds,
                            speed,
                            peak_.flops > 0 ? flops / step_seconds / peak_.flops : std::nan(""),
                            simulated_,
                            1e3 * result.compute_seconds,
                            1e3 * result.optimizer_seconds,
                            1e3 * result.network_seconds,
                            result.sent_bytes,
                            energy_.watts() * step_seconds,
                            simulated_ ? std::nan("") : cost_of(s.price_per_hour, step_seconds)};
  metrics_.add(metrics);

  // The first step pays for cold caches and page faults, so the second one starts the average again.
  smooth_step_seconds_ = std::lerp(smooth_step_seconds_, step_seconds, step <= first_step_ + 1 ? 1 : 0.1);
  const double left = s.minutes > 0 ? 60 * s.minutes - total_seconds : (s.steps - step) * smooth_step_seconds_;
  const bool milestone = step == first_step_ || step == s.stop_at || left <= 0;
  if (milestone || since_line_.seconds() > (log::is_terminal() ? 0.1 : 1)) {
    const std::string real_share =
        job_.conversations ? fmt::format(" | {:.0f}% real tokens", 100.0 * real_tokens_ / positions_) : "";
    line_ =
        fmt::format("step {}{} | loss {:.4f} | {}{} | {} left", step, s.minutes > 0 ? "" : fmt::format("/{}", s.steps),
                    result.loss, speed_text(metrics), real_share, human_duration(left));
    log::is_terminal() && !milestone ? log::live_line(line_) : log::info("{}", line_);
    since_line_ = {};
  }

  const int64_t epoch = step * s.batch / windows_, epoch_before = (step - 1) * s.batch / windows_;
  if (left > 0 && s.mix.empty() &&
      std::bit_width<uint64_t>(epoch) > std::bit_width<uint64_t>(epoch_before)) {  // after 1, 2, 4, 8...
    log::info("step {} | epoch {} begins", step, epoch + 1);
  }
}

void ProgressLog::validated(int64_t step, const Score& score, const std::vector<SourceLoss>& sources,
                            double best_loss) {
  metrics_.add(EvalMetrics{step, score.loss(), score.bits_per_byte(), sources});
  std::string line = fmt::format("step {} | validation loss {:.4f}", step, score.loss());
  if (score.bytes > 0) line += fmt::format(" | {:.4f} bits per byte", score.bits_per_byte());
  for (const auto& [name, val_loss] : sources) {
    line += fmt::format(" | {} {}", name, std::isnan(val_loss) ? "n/a" : fmt::format("{:.4f}", val_loss));
  }
  log::info("{}", line);

  // A warning that was spent on a wobble comes again if the loss goes much higher.
  const bool has_risen = score.loss() > std::max(kClearlyWorse * best_loss, best_loss + kSmallestRise);
  if (has_risen && score.loss() > kMuchWorse * warned_loss_) {
    warned_loss_ = score.loss();
    log::warn("validation loss has turned upward, from {:.4f}. The best model so far stays in the run's best/ folder.",
              best_loss);
  }
}

void ProgressLog::sampled(int64_t step, const std::string& text) {
  metrics_.add_sample(step, text);
  log::info("step {} | sample:\n{}", step, text);
}

}  // namespace handspun
