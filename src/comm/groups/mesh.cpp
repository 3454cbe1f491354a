#include "lockstep/comm/mesh.h"

#include <map>
#include <utility>

#include "base/error.h"

namespace lockstep::comm {
namespace {

/// Puts the ranks that have the same key in one list.
template <typename KeyOf>
RankLists partition(const Mesh& mesh, const KeyOf& key_of) {
  std::map<decltype(key_of(0)), std::vector<int>> by_key;
  for (int rank = 0; rank < mesh.size(); ++rank) by_key[key_of(rank)].push_back(rank);
  RankLists lists;
  for (auto& [key, ranks] : by_key) lists.push_back(std::move(ranks));
  return lists;
}

}  // namespace

Mesh::Mesh(int dp, int tp, int etp, int pp) : dp_(dp), tp_(tp), etp_(etp), pp_(pp) {
  int ranks = 0;
  int all = 0;
  if (pp < 1) fail<InvalidArgument>("there is no mesh with pp={}", pp);
  if (dp < 1 || tp < 1 || etp < 1 || __builtin_mul_overflow(dp, tp, &ranks) ||
      __builtin_mul_overflow(ranks, pp, &all)) {
    fail<InvalidArgument>("there is no mesh with dp={}, tp={} and etp={}", dp, tp, etp);
  }
  if (ranks % etp != 0) fail<InvalidArgument>("etp={} doesn't divide dp x tp = {}", etp, ranks);
}

RankLists Mesh::tp_groups() const {
  return partition(*this, [this](int rank) { return std::pair(dp_rank(rank), pp_rank(rank)); });
}

RankLists Mesh::pp_groups() const {
  return partition(*this, [this](int rank) { return std::pair(dp_rank(rank), tp_rank(rank)); });
}

RankLists Mesh::dp_groups() const {
  return partition(*this, [this](int rank) { return std::pair(pp_rank(rank), tp_rank(rank)); });
}

RankLists Mesh::replica_groups() const {
  return partition(*this, [this](int rank) { return dp_rank(rank); });
}

RankLists Mesh::mc2_groups() const {
  return partition(*this, [this](int rank) { return pp_rank(rank); });
}

RankLists Mesh::etp_groups() const {
  return partition(*this,
                   [this](int rank) { return std::pair(pp_rank(rank), mc2_rank(rank) / etp_); });
}

RankLists Mesh::ep_groups() const {
  return partition(*this,
                   [this](int rank) { return std::pair(pp_rank(rank), mc2_rank(rank) % etp_); });
}

}  // namespace lockstep::comm
