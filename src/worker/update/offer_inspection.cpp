#include "worker/update/offer_inspection.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <set>
#include <thread>

#include "base/os/float_mode.h"
#include "base/os/host.h"
#include "weights/table/inspection.h"
#include "worker/peers/agreement.h"

namespace lockstep::worker {
namespace {

bool are_same_memory(const HeldOffer& a, const HeldOffer& b) {
  return a.values.data == b.values.data && a.values.dtype == b.values.dtype &&
         a.values.strides == b.values.strides && a.offer.part.box == b.offer.part.box;
}

// A state dict lists a tied tensor twice, and reading it once is enough. So this maps each of this
// rank's offers to the first one that has the same memory.
std::map<size_t, size_t> find_own_sources(std::span<const HeldOffer> offers,
                                          const std::vector<bool>& needs_fingerprint, int rank) {
  std::map<size_t, size_t> sources;
  std::map<const void*, size_t> first_at;
  for (size_t i = 0; i < offers.size(); ++i) {
    if (offers[i].offer.holder != rank) continue;
    const size_t first =
        needs_fingerprint[i] ? first_at.emplace(offers[i].values.data, i).first->second : i;
    sources[i] = are_same_memory(offers[first], offers[i]) ? first : i;
  }
  return sources;
}

// Ranks that hold no offer are only waiting, so the holders share all of the CPUs.
int inspecting_threads(std::span<const HeldOffer> offers) {
  constexpr int kEnoughForTheMemory = 8;
  constexpr size_t kFewTensors = 4;
  const auto is_on_device = [](const HeldOffer& held) { return held.offer.is_on_device; };
  // A platform takes one call at a time.
  if (offers.size() < kFewTensors || std::ranges::any_of(offers, is_on_device)) return 1;
  std::set<int> holders;
  for (const HeldOffer& held : offers) holders.insert(held.offer.holder);
  return std::clamp(allowed_cpus() / static_cast<int>(holders.size()), 1, kEnoughForTheMemory);
}

// Ranks that wait for this one keep yielding, so their CPUs look busy, and Linux may leave a new
// thread queued behind the one that made it.
void keep_off_this_cpu(std::jthread& thread) {
  cpu_set_t others;
  if (::sched_getaffinity(0, sizeof others, &others) != 0) return;
  CPU_CLR(::sched_getcpu(), &others);
  ::pthread_setaffinity_np(thread.native_handle(), sizeof others, &others);
}

void for_each_in_parallel(size_t count, int threads, const std::function<void(size_t)>& task) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    const DefaultFloatMode float_mode;
    for (size_t i = next++; i < count; i = next++) task(i);
  };
  std::vector<std::future<void>> results;
  std::mutex placing;  // To place a thread that has ended would place this one instead.
  std::vector<std::jthread> helpers;
  for (int i = 1; i < threads; ++i) {
    std::packaged_task<void()> help(work);
    results.push_back(help.get_future());
    const std::scoped_lock lock(placing);
    keep_off_this_cpu(helpers.emplace_back([&placing, help = std::move(help)]() mutable {
      help();
      const std::scoped_lock placed(placing);
    }));
  }
  work();
  for (std::future<void>& result : results) result.get();
}

Inspection inspect_offer(const HeldOffer& held, bool wants_fingerprint,
                         const weights::WeightTable& table, Platform& platform) {
  const auto& [name, shape, box] = held.offer.part;
  if (weights::is_fp8_offer(name, held.offer.dtype))
    return weights::inspect_fp8(platform, held.values);
  const Dtype dtype = table.rounded_dtype(name, shape);
  return held.offer.is_on_device
             ? weights::inspect_on(platform, held.values, box.offset, dtype, wants_fingerprint)
             : weights::inspect(held.values, box.offset, dtype, wants_fingerprint);
}

}  // namespace

std::vector<weights::Offer> without_values(std::span<const HeldOffer> held) {
  std::vector<weights::Offer> offers(held.size());
  std::ranges::transform(held, offers.begin(), &HeldOffer::offer);
  return offers;
}

void inspect_offers(comm::Group& group, std::vector<HeldOffer>& offers,
                    const weights::Ledger& ledger, const weights::WeightTable& table,
                    Platform& platform) {
  const std::vector<bool> needed = ledger.needs_fingerprints(without_values(offers));
  const std::map<size_t, size_t> sources = find_own_sources(offers, needed, group.rank());
  std::map<size_t, uint64_t> own;
  run_together(group, [&] {
    std::vector<Inspection> found(offers.size());
    for_each_in_parallel(offers.size(), inspecting_threads(offers), [&](size_t i) {
      if (sources.contains(i) && sources.at(i) == i)
        found[i] = inspect_offer(offers[i], needed[i], table, platform);
    });
    for (const auto& [i, source] : sources) {
      if (!found[source].is_finite)
        fail<InvalidArgument>("{} holds NaN or infinity", offers[i].offer.part.name);
      if (needed[i]) own[i] = found[source].fingerprint;
    }
  });
  for (const auto& fingerprints : all_gather_value(group, own)) {
    for (const auto& [index, fingerprint] : fingerprints)
      offers[index].offer.fingerprint = fingerprint;
  }
}

}  // namespace lockstep::worker
