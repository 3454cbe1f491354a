#pragma once

#include <deque>
#include <memory>
#include <set>
#include <string>

#include "base/os/progress.h"
#include "cli/batch/input.h"
#include "cli/batch/job_options.h"
#include "cli/batch/output.h"
#include "lockstep/engine.h"
#include "protocol/rows/row.h"

namespace lockstep::cli {

enum class ResultStyle {
  kJsonLines,
  kText,
  kStreamedText,  ///< Only for a job of one sample.
};

/// Feeds an input's rows to an engine, and writes their results in order. One thread waits for the
/// input and the engine together, so that neither holds up the other.
class BatchJob {
 public:
  /// `done` are the rows of an earlier run, which `input` no longer has.
  BatchJob(Engine& engine, const EngineOptions& engine_options, RowDefaults defaults, Input& input,
           Output& output, ResultStyle style, RowCounts done);

  /// Returns when all rows are written, or after an interrupt. Throws EngineError.
  void run();

  /// The rows in the output, those of an earlier run included.
  RowCounts written() const { return written_; }
  bool has_begun_output() const { return output_begun_; }

 private:
  class Inbox;

  /// A row that has been read and not yet written.
  struct Slot {
    std::string place;
    RowDigest digest;
    protocol::RowLabels labels;
    SamplingParams params;
    size_t bytes = 0;                 ///< What it counts for in `held_bytes_`.
    std::optional<std::string> text;  ///< The result, once there is one.
    std::optional<std::string> error;
  };

  bool has_room() const;
  void start(const InputRow& row);
  void wait();
  void receive(int64_t index, const RequestOutput& output);
  void complete(Slot& slot, std::string text);
  void reject(Slot& slot, const std::string& cause);
  void write_finished_rows();
  void write(std::string_view text, RowDigest digest);
  void begin_output();
  void note_extra_keys(const std::vector<std::string>& keys);
  void warn_of_extra_keys();
  void show_progress();

  Engine& engine_;
  RowDefaults defaults_;
  protocol::Catalog catalog_;
  Input& input_;
  Output& output_;
  ResultStyle style_;
  int64_t replicas_;
  int64_t max_num_seqs_;
  std::shared_ptr<Inbox> inbox_;  // Shared with callbacks, which may outlive the job.

  std::deque<Slot> window_;  // Its first row has the index written_.rows.
  RowCounts written_;
  int64_t finished_rows_;
  int64_t running_rows_ = 0;
  int64_t running_samples_ = 0;
  int64_t running_logprob_bytes_ = 0;
  size_t held_bytes_ = 0;
  bool output_begun_ = false;

  std::set<std::string> extra_keys_;
  size_t extra_keys_reported_ = 0;
  int errors_logged_ = 0;
  ProgressBar bar_;
};

}  // namespace lockstep::cli
