#pragma once

#include <vector>

#include "lockstep/export.h"

namespace lockstep::comm {

/// Lists of ranks, one for each group of a kind.
using RankLists = std::vector<std::vector<int>>;

/// The layout of dp x pp x tp ranks: rank = (dp_rank x pp + pp_rank) x tp + tp_rank. A replica is a
/// pipeline of pp stages, each of tp ranks. The same stage of all replicas shares its experts.
class LOCKSTEP_API Mesh {
 public:
  /// Throws InvalidArgument unless all are positive and `etp` divides dp x tp.
  Mesh(int dp, int tp, int etp = 1, int pp = 1);

  int size() const { return dp_ * pp_ * tp_; }
  int dp_rank(int rank) const { return rank / (pp_ * tp_); }
  int pp_rank(int rank) const { return rank / tp_ % pp_; }
  int tp_rank(int rank) const { return rank % tp_; }
  /// Its place in its group of mc2_groups().
  int mc2_rank(int rank) const { return dp_rank(rank) * tp_ + tp_rank(rank); }

  RankLists tp_groups() const;
  RankLists pp_groups() const;
  RankLists dp_groups() const;
  RankLists replica_groups() const;
  /// The same stage of all replicas, whose ranks send tokens to each other's experts.
  RankLists mc2_groups() const;
  /// Runs of `etp` of those ranks, which hold parts of the same experts.
  RankLists etp_groups() const;
  /// Those of them that hold the same part of different experts.
  RankLists ep_groups() const;

 private:
  int dp_;
  int tp_;
  int etp_;
  int pp_;
};

}  // namespace lockstep::comm
