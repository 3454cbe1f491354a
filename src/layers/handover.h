#pragma once

#include "layers/context.h"

namespace lockstep::layers {

/// The residual on its way from one stage to the next, in float32 as between any two layers. Every
/// rank of a stage has all of it. So each sends only some columns, and the next stage gathers them:
/// the link between two stages may be slow.
class Handover {
 public:
  Handover(const Context& context, int64_t hidden)
      : columns_(context.split(hidden)), source_(context.handed_over()) {}

  /// Of what this rank sends and receives.
  int64_t width() const { return columns_.own.size(); }

  Value record_share(Recorder& r, Value x) const {
    return r.record(op::Columns{columns_.own.begin, width(), columns_.total}, {x});
  }

  /// It needs Batch::source_rows to count from 0.
  Value record_received(Recorder& r) const {
    return r.record(op::AllGather{columns_.widths}, {r.record(op::GatherRows{source_, width()})});
  }

 private:
  Split columns_;
  Location source_;
};

}  // namespace lockstep::layers
