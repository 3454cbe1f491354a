#pragma once

#include <memory>

#include "lockstep/plugin/platform.h"

namespace lockstep::worker {

/// A program that lasts through sleep: suspended if its platform can do that, and otherwise
/// compiled again.
class CompiledProgram {
 public:
  /// The options must outlive it. It starts asleep.
  CompiledProgram(Platform& platform, Program program, const CompileOptions& options)
      : platform_(platform), program_(std::move(program)), options_(options) {}

  void launch(const Batch& batch) { executable_->launch(batch); }

  /// Before its groups are suspended.
  void sleep() {
    if (!executable_->suspend()) executable_.reset();
  }

  /// After they have resumed.
  void wake() {
    if (executable_) return executable_->resume();
    executable_ = platform_.compile(program_, options_);
  }

 private:
  Platform& platform_;
  Program program_;
  const CompileOptions& options_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace lockstep::worker
