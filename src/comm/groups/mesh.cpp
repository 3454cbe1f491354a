#include "lockstep/comm/mesh.h"

#include "base/error.h"

namespace lockstep::comm {
namespace {

/// Puts each rank in the list that `group_of` names.
RankLists partition(const Mesh& mesh, int (Mesh::*group_of)(int) const) {
  RankLists lists((mesh.*group_of)(mesh.size() - 1) + 1);
  for (int rank = 0; rank < mesh.size(); ++rank) lists[(mesh.*group_of)(rank)].push_back(rank);
  return lists;
}

}  // namespace

Mesh::Mesh(int dp, int tp, int etp) : dp_(dp), tp_(tp), etp_(etp) {
  int ranks = 0;
  if (dp < 1 || tp < 1 || etp < 1 || __builtin_mul_overflow(dp, tp, &ranks)) {
    fail<InvalidArgument>("there is no mesh with dp={}, tp={} and etp={}", dp, tp, etp);
  }
  if (ranks % etp != 0) fail<InvalidArgument>("etp={} doesn't divide dp x tp = {}", etp, ranks);
}

RankLists Mesh::tp_groups() const { return partition(*this, &Mesh::dp_rank); }
RankLists Mesh::dp_groups() const { return partition(*this, &Mesh::tp_rank); }
RankLists Mesh::etp_groups() const { return partition(*this, &Mesh::ep_rank); }
RankLists Mesh::ep_groups() const { return partition(*this, &Mesh::etp_rank); }

}  // namespace lockstep::comm
