#include "cli/batch/batch_job.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "base/deadline.h"
#include "base/error.h"
#include "base/mailbox.h"
#include "base/os/log.h"
#include "cli/common/signals.h"
#include "protocol/rows/result_format.h"

namespace lockstep::cli {
namespace {

// Enough for a replica to go on at full width while one row takes thousands of steps.
constexpr size_t kHeldBytesPerReplica = size_t{64} << 20;
// With thousands of log-probabilities per token, a full batch of results would not fit in memory.
constexpr int64_t kLogprobBytesPerReplica = int64_t{1} << 30;
// How soon an interrupt, or the failure of an idle engine, is noticed.
constexpr int kTickMilliseconds = 100;
constexpr size_t kMaxExtraKeysListed = 32;
constexpr int kMaxErrorsLogged = 10;

// The most that a row's lists of best tokens can grow to while it runs.
int64_t logprob_bytes(const SamplingParams& params, size_t row_bytes, const EnginePlan& plan) {
  const auto bytes = [&](std::optional<int> count, int64_t tokens) {
    const int64_t best =
        count == -1 ? plan.vocab_size : std::min(count.value_or(0), plan.vocab_size);
    return static_cast<double>(best * std::min<int64_t>(tokens, plan.max_model_len)) *
           sizeof(TokenLogprob);
  };
  // A prompt has about one token per byte at most.
  const double total = params.n * bytes(params.logprobs, params.max_tokens) +
                       bytes(params.prompt_logprobs, static_cast<int64_t>(row_bytes));
  return static_cast<int64_t>(std::min<double>(total, kLogprobBytesPerReplica));
}

}  // namespace

/// Carries outputs from the engine's thread, with a descriptor to poll.
class BatchJob::Inbox {
 public:
  using Item = std::pair<int64_t, RequestOutput>;

  Inbox() : event_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!event_) fail_errno("cannot create an eventfd");
  }

  int descriptor() const { return event_.get(); }

  void push(Item item) {
    items_.push(std::move(item));
    ::eventfd_write(event_.get(), 1);
  }

  std::optional<Item> pop() {
    eventfd_t ignored = 0;
    ::eventfd_read(event_.get(), &ignored);  // First, so that a later push wakes the next poll.
    return items_.try_pop();
  }

 private:
  Fd event_;
  Mailbox<Item> items_;
};

BatchJob::BatchJob(Engine& engine, const EngineOptions& engine_options, RowDefaults defaults,
                   Input& input, Output& output, ResultStyle style, RowCounts done)
    : engine_(engine),
      defaults_(std::move(defaults)),
      catalog_(protocol::catalog_of(engine)),
      input_(input),
      output_(output),
      style_(style),
      replicas_(engine_options.data_parallel_size),
      max_num_seqs_(engine_options.max_num_seqs),
      inbox_(std::make_shared<Inbox>()),
      written_(done),
      finished_rows_(done.rows),
      bar_(style != ResultStyle::kStreamedText) {}

void BatchJob::run() {
  while (interrupt_status() == 0) {
    // Starting a row may fetch its images, and finished rows should not wait for hundreds of those.
    const Deadline tick = Deadline::after(std::chrono::milliseconds(kTickMilliseconds));
    while (has_room() && interrupt_status() == 0 && !tick.passed()) {
      const std::optional<InputRow> row = input_.pop();
      if (!row) break;
      start(*row);
    }
    write_finished_rows();
    if (input_.exhausted() && window_.empty()) {
      begin_output();
      break;
    }
    show_progress();
    wait();
  }
  bar_.clear();
  warn_of_extra_keys();
  if (output_begun_) output_.finish();
  if (interrupt_status() != 0) return;
  input_.check_unchanged();
  output_.complete();
}

// Twice what the replicas run at once, so that they never wait for us.
bool BatchJob::has_room() const {
  const bool engine_has_work =
      running_rows_ >= 2 * replicas_ && running_samples_ >= 2 * replicas_ * max_num_seqs_;
  return !engine_has_work && held_bytes_ < kHeldBytesPerReplica * replicas_ &&
         running_logprob_bytes_ < kLogprobBytesPerReplica * replicas_;
}

void BatchJob::start(const InputRow& row) {
  begin_output();
  protocol::ParsedRow parsed = parse_row(row, defaults_, catalog_);
  note_extra_keys(parsed.unknown_keys);
  Slot& slot = window_.emplace_back(Slot{row.place(),
                                         {row.digest()},
                                         std::move(parsed.labels),
                                         parsed.request.params,
                                         row.text.size()});
  held_bytes_ += sizeof slot + slot.bytes;
  if (parsed.error) return reject(slot, *parsed.error);

  parsed.request.stream = style_ == ResultStyle::kStreamedText;
  const auto deliver = [inbox = inbox_, index = row.index](RequestOutput output) {
    inbox->push({index, std::move(output)});
  };
  try {
    engine_.submit(std::move(parsed.request), deliver, &slot.digest.images);
  } catch (const InvalidArgument& error) {
    return reject(slot, error.what());
  }
  ++running_rows_;
  running_samples_ += slot.params.n;
  running_logprob_bytes_ += logprob_bytes(slot.params, slot.bytes, engine_.plan());
}

void BatchJob::wait() {
  const int input_descriptor = has_room() ? input_.descriptor_to_poll() : -1;
  // Writing may have made room for rows that are already read.
  const bool can_start = has_room() && input_descriptor < 0 && !input_.exhausted();
  pollfd sources[] = {{inbox_->descriptor(), POLLIN, 0}, {input_descriptor, POLLIN, 0}};
  ::poll(sources, std::size(sources), can_start ? 0 : kTickMilliseconds);

  while (const std::optional<Inbox::Item> item = inbox_->pop()) receive(item->first, item->second);
  if (running_rows_ == 0) engine_.check_health();
  if (sources[1].revents != 0) input_.read_more();
}

void BatchJob::receive(int64_t index, const RequestOutput& output) {
  if (output.status == RequestStatus::kEngineFailed) {
    write_finished_rows();
    throw EngineError(output.error);
  }
  Slot& slot = window_.at(index - written_.rows);
  if (output.status == RequestStatus::kRunning) {
    return write(protocol::format_plain_text(index, output), slot.digest);
  }
  --running_rows_;
  running_samples_ -= slot.params.n;
  running_logprob_bytes_ -= logprob_bytes(slot.params, slot.bytes, engine_.plan());
  if (output.status == RequestStatus::kFailed) {
    reject(slot, output.error);
  } else if (style_ == ResultStyle::kJsonLines) {
    complete(slot, format_result_row(slot.labels, slot.params, output));
  } else {
    complete(slot, protocol::format_plain_text(index, output));
  }
}

void BatchJob::complete(Slot& slot, std::string text) {
  text.shrink_to_fit();
  held_bytes_ = held_bytes_ - slot.bytes + text.size();
  slot.bytes = text.size();
  slot.text = std::move(text);
  slot.labels = {};
  slot.params = {};
  ++finished_rows_;
}

void BatchJob::reject(Slot& slot, const std::string& cause) {
  slot.error = fmt::format("{}: {}", slot.place, cause);
  const bool as_row = style_ == ResultStyle::kJsonLines;
  complete(slot, as_row ? format_error_row(slot.labels, *slot.error) : "");
}

void BatchJob::write_finished_rows() {
  for (; !window_.empty() && window_.front().text; window_.pop_front()) {
    const Slot& slot = window_.front();
    // By the first result many rows have been seen, and a misspelt key has cost little time.
    if (!slot.error && extra_keys_reported_ == 0) warn_of_extra_keys();
    write(*slot.text, slot.digest);
    if (slot.error && (style_ != ResultStyle::kJsonLines || ++errors_logged_ <= kMaxErrorsLogged)) {
      bar_.clear();
      log::error("{}", *slot.error);
    }
    ++written_.rows;
    written_.failed += slot.error ? 1 : 0;
    held_bytes_ -= sizeof slot + slot.bytes;
  }
}

void BatchJob::write(std::string_view text, RowDigest digest) {
  if (!output_.is_resumable()) bar_.clear();  // It may be the same terminal.
  output_.write(text, digest);
}

// Not before the first row, which may yet show that a pipe carries the wrong kind of file.
void BatchJob::begin_output() {
  if (output_begun_) return;
  output_.begin([&engine = engine_] { engine.check_health(); });
  output_begun_ = true;
}

void BatchJob::note_extra_keys(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    if (extra_keys_.size() < kMaxExtraKeysListed) extra_keys_.insert(Json(key).excerpt());
  }
}

void BatchJob::warn_of_extra_keys() {
  if (extra_keys_.size() == std::exchange(extra_keys_reported_, extra_keys_.size())) return;
  bar_.clear();
  log::warning("unknown keys are copied to \"extra\" and have no effect: {}{}",
               fmt::join(extra_keys_, ", "),
               extra_keys_.size() < kMaxExtraKeysListed ? "" : ", ...");
}

void BatchJob::show_progress() {
  if (!bar_.due()) return;
  const double rate =
      static_cast<double>(engine_.stats().generated_tokens) / bar_.elapsed_seconds();
  const std::optional<InputSummary>& all = input_.summary();
  if (all && all->rows > 0) {
    bar_.draw(static_cast<double>(finished_rows_) / static_cast<double>(all->rows),
              fmt::format("{}/{} rows, {:.0f} tokens/s", finished_rows_, all->rows, rate));
  } else {
    bar_.draw(-1, fmt::format("{} rows, {:.0f} tokens/s", finished_rows_, rate));
  }
}

}  // namespace lockstep::cli
