#pragma once

namespace lockstep::sched {

struct Limits {
  int max_sequences = 0;
  int max_tokens = 0;  ///< In one step.
  int blocks = 0;
  int spare_blocks = 0;  ///< See BlockPool.
  bool prefix_caching = true;
  int tile_tokens = 0;
  bool runs_ahead = false;  ///< Keeps new tokens in slots on the device. It excludes drafts.

  /// For the layers that have a window, if any do. There are as many blocks as above, or at least
  /// blocks_in_window().
  int window = 0;
  int window_blocks = 0;
  /// For recurrent layers, if there are any: at least `max_sequences`. They exclude drafts, since a
  /// state cannot take a token back.
  int states = 0;
  /// Of a pipeline, which has a step in flight for each. Several exclude `runs_ahead`: a sequence
  /// sits out the steps that are planned before its token has come back.
  int stages = 1;

  int steps_in_flight() const { return runs_ahead ? 2 : stages; }
};

}  // namespace lockstep::sched
