#pragma once

#include <vector>

#include "lockstep/export.h"

namespace lockstep::comm {

/// Lists of ranks, one for each group of a kind.
using RankLists = std::vector<std::vector<int>>;

/// The layout of dp x tp ranks: rank = dp_rank x tp + tp_rank.
class LOCKSTEP_API Mesh {
 public:
  /// Throws InvalidArgument unless all are positive and `etp` divides dp x tp.
  Mesh(int dp, int tp, int etp = 1);

  int size() const { return dp_ * tp_; }
  int dp_rank(int rank) const { return rank / tp_; }
  int tp_rank(int rank) const { return rank % tp_; }

  RankLists tp_groups() const;
  RankLists dp_groups() const;
  /// Runs of `etp` ranks, which hold parts of the same experts.
  RankLists etp_groups() const;
  /// Ranks that hold the same part of different experts.
  RankLists ep_groups() const;

 private:
  int ep_rank(int rank) const { return rank / etp_; }
  int etp_rank(int rank) const { return rank % etp_; }

  int dp_;
  int tp_;
  int etp_;
};

}  // namespace lockstep::comm
