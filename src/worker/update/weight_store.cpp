#include "worker/update/weight_store.h"

#include <algorithm>

#include "base/os/log.h"
#include "weights/files/coded_tensor.h"
#include "weights/files/model_folder.h"
#include "weights/table/fused_experts.h"
#include "weights/table/inspection.h"
#include "worker/peers/agreement.h"
#include "worker/peers/messages.h"
#include "worker/update/agreed_checkpoint.h"
#include "worker/update/offer_inspection.h"

namespace lockstep::worker {
namespace {

using weights::Offer;
using weights::TensorPart;

std::span<std::byte> bytes_of(const comm::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data), tensor.nbytes()};
}

void warn_of_float16(const weights::Checkpoint& checkpoint) {
  const auto is_float16 = [](const auto& entry) { return entry.second.dtype == Dtype::kF16; };
  if (std::ranges::none_of(checkpoint.tensors(), is_float16)) return;
  log::warning(
      "the checkpoint is in float16, which the dtype auto rounds to bfloat16; the dtype "
      "float32 keeps its values exactly");
}

}  // namespace

WeightStore::WeightStore(Platform& platform, Region& memory, const weights::WeightTable& table,
                         const Groups& groups, std::function<void()> poll, weights::Portion portion)
    : platform_(platform),
      memory_(memory),
      table_(table),
      io_(platform, table),
      peers_(groups.peers),
      holders_(groups.holders),
      replica_size_(groups.replica_size),
      host_(groups.host),
      portion_(portion),
      poll_(std::move(poll)),
      ledger_(table.tensors(), table.aliases(), table.draft_prefix()),
      device_route_(groups.device) {}

void WeightStore::write_all(const weights::WeightSource& source) {
  run_together(peers_, [&] { wake(); });  // Each sharer commits a part of the memory.
  weights::read_weights(table_, source, platform_, &io_, poll_, portion_);
  platform_.synchronize();
}

void WeightStore::load(const EngineOptions& options, comm::Group& everyone) {
  if (options.load_format == LoadFormat::kDummy)
    return write_all(*weights::make_dummy_source(table_));
  const AgreedCheckpoint checkpoint(everyone, options.model, {host_, platform_, table_, poll_});
  if (everyone.rank() == 0 && options.dtype == "auto") warn_of_float16(checkpoint.files());
  write_all(checkpoint.source());
  checkpoint.files().stamps().check_unchanged();
}

void WeightStore::update_from_disk(const control::LoadWeights& request) {
  const AgreedCheckpoint checkpoint(peers_, request.folder, {host_, platform_, table_, poll_});
  // Read all of it once without writing. That costs far less than losing the old weights to a file
  // that turns out to be bad halfway.
  run_together(peers_, [&] {
    weights::read_weights(table_, checkpoint.source(), platform_, nullptr, poll_, portion_);
  });
  // The files are open, so only a write into them could still change what we read. Leases make
  // such a writer wait.
  const std::list<ReadLease> leases = checkpoint.files().hold_off_writers();
  run_together(peers_, [&] {
    weights::ModelFolder(request.folder).check_has_hashes(request.file_hashes);
    checkpoint.files().stamps().check_unchanged();
  });
  ledger_.begin_writing();
  run_together(peers_, [&] {
    write_all(checkpoint.source());
    checkpoint.files().check_not_written();
  });
  ledger_.commit_all();
}

// With shard holders, errors must reach two groups: the holders, which span several engines, and
// this engine's ranks. So each phase among the holders ends in an agreement among the ranks.
void WeightStore::put(const LocalCall& call, bool commits) {
  comm::Group& holders = call.shard_holders != nullptr ? *call.shard_holders : peers_;
  std::vector<HeldOffer> offers;
  run_together(peers_, [&] {
    offers = collect_offers(holders, call, commits);
    inspect_offers(holders, offers, ledger_, table_, platform_);
    const auto take = [&] { offers = admit(std::move(offers), commits); };
    // The holders may belong to engines of different dtypes, of which only some refuse.
    call.shard_holders != nullptr ? run_together(holders, take) : take();
  });
  require_same(peers_, ledger_.summary(), "got different updates");
  const auto has_values = [](const HeldOffer& held) { return held.offer.part.box.numel() > 0; };
  if (std::ranges::any_of(offers, has_values)) ledger_.begin_writing();
  wake();
  run_together(peers_, [&] {
    // To send another sharer some of the values would take as long as to write them.
    exchange_weights(holders, device_route_, offers, table_, portion_.place == 0 ? &io_ : nullptr);
    platform_.synchronize();
  });
  if (!commits) return;
  ledger_.commit();
  device_route_.close();
}

// Everybody's offers, in rank order.
std::vector<HeldOffer> WeightStore::collect_offers(comm::Group& group, const LocalCall& call,
                                                   bool commits) {
  std::vector<HeldOffer> own;
  run_together(group, [&] {
    if (call.abandoned) fail<InvalidArgument>("the update was abandoned: {}", *call.abandoned);
    for (const NamedTensor& tensor : call.tensors) {
      if (table_.ignores(tensor.name)) continue;
      ledger_.check_part(weights::describe_offer(table_.rules(), tensor), table_.rules());
      const bool is_fp8 = weights::is_fp8_offer(tensor.name, tensor.values.dtype);
      for (const NamedTensor& one :
           is_fp8 ? std::vector{tensor} : weights::unfuse(table_.rules(), tensor)) {
        const bool is_on_device = !one.values.device.is_host();
        if (is_on_device) check_device(one);
        own.push_back({{weights::describe_offer(table_.rules(), one), one.values.dtype,
                        group.rank(), is_on_device},
                       one.values});
      }
    }
  });
  require_same(group, commits ? "it ends" : "it goes on", "disagree on the update's length");

  std::vector<HeldOffer> all;
  size_t next_own = 0;
  for (const std::vector<Offer>& offers : all_gather_value(group, without_values(own))) {
    for (const Offer& offer : offers)
      all.push_back(offer.holder == group.rank() ? own[next_own++] : HeldOffer{offer});
  }
  // The holders may belong to engines of another model.
  run_together(group, [&] {
    for (const HeldOffer& held : all) check_offer(held.offer);
  });
  return all;
}

void WeightStore::check_offer(const Offer& offer) const {
  const std::string& name = offer.part.name;
  ledger_.check_part(offer.part);
  if (!weights::is_fp8_offer(name, offer.dtype)) return;
  const std::string matrix = weights::fp8_codes_name(name).value_or(name);
  if (is_fp8(table_.coding(matrix, table_.shape_of(matrix)))) return;
  fail<InvalidArgument>("{} comes in FP8, but the engine does not hold it so", matrix);
}

void WeightStore::check_device(const NamedTensor& tensor) const {
  const Device own = platform_.traits().device;
  if (!own.reaches(tensor.values.device)) {
    fail<InvalidArgument>("{} is on {}, but the engine runs on {}; copy it to the host",
                          tensor.name, to_string(tensor.values.device), to_string(own));
  }
  const auto [name, shape, box] = weights::describe_offer(table_.rules(), tensor);
  const bool is_int8 = table_.stored_dtype(name, shape) == Dtype::kI8;
  if (is_int8 && box.numel() > 0 && box.extent[1] != shape[1]) {
    fail<InvalidArgument>(
        "an int8 engine takes whole rows from a device, but {} is sharded by columns", name);
  }
}

// The offers that are to be written, under the names that they are stored by.
std::vector<HeldOffer> WeightStore::admit(std::vector<HeldOffer> offers, bool commits) {
  std::vector<HeldOffer> useful;
  for (const size_t index : ledger_.receive(without_values(offers))) {
    TensorPart& part = useful.emplace_back(std::move(offers[index])).offer.part;
    part.name = ledger_.stored_name(part.name);
  }
  if (commits) ledger_.check_complete();
  return useful;
}

void WeightStore::abandon() {
  ledger_.abandon();
  io_.drop_pieces();
  device_route_.close();
}

void WeightStore::discard() {
  ledger_.discard_all();
  memory_.decommit();
  offloaded_.reset();
  is_awake_ = false;
}

void WeightStore::offload() {
  if (!is_awake_ || platform_.traits().device.is_host()) return;
  offloaded_ = comm::Tensor::empty(Dtype::kU8, {static_cast<int64_t>(table_.bytes())});
  platform_.download(bytes_of(*offloaded_), memory_.start());
  memory_.decommit();
  is_awake_ = false;
}

void WeightStore::wake() {
  memory_.grow_to(table_.bytes());
  if (offloaded_) platform_.upload(memory_.start(), bytes_of(*offloaded_));
  offloaded_.reset();
  is_awake_ = true;
}

std::string WeightStore::digest() {
  if (const std::string missing = ledger_.describe_missing(); !missing.empty()) {
    fail<NotServing>("there is no digest while weights are missing: {}", missing);
  }
  std::string result;
  read_back([&] { result = compare_digests(); });
  return result;
}

std::optional<std::string> WeightStore::find_changed(std::span<const NamedTensor> tensors) {
  std::map<std::string, uint64_t> given;
  run_together(peers_, [&] {
    for (const NamedTensor& tensor : tensors) {
      const auto [name, shape, box] = weights::describe(table_.rules(), tensor);
      const Dtype dtype = table_.stored_dtype(ledger_.stored_name(name), shape);
      const Coding coding = table_.coding(name, shape);
      given[name] = coding == Coding::kNone
                        ? weights::stored_fingerprint(tensor.values, box.offset, dtype)
                        : weights::coded_fingerprint(tensor.values, dtype, coding);
    }
  });
  for (auto& others : all_gather_value(peers_, given)) given.merge(others);

  std::optional<std::string> changed;
  const std::vector<TensorPart> wholes = table_.tensors();
  for (const auto& entry : given) {
    const auto whole =
        std::ranges::find(wholes, ledger_.stored_name(entry.first), &TensorPart::name);
    if (whole == wholes.end()) return entry.first;
    if (ledger_.is_missing(whole->name))
      fail<NotServing>("{} cannot be compared with the model's while that is missing", entry.first);
    const size_t index = whole - wholes.begin();
    read_back([&] {
      if (stored_.fingerprints(0, index)[index] != entry.second) changed = entry.first;
    });
    if (changed) break;
  }
  return changed;
}

// Only the platform can read its own layout, so weights that sleep on the host go there and back.
void WeightStore::read_back(const std::function<void()>& read) {
  if (!offloaded_) return read();
  wake();
  const std::optional<Refusal> refusal = attempt(read);
  offload();
  if (refusal) refusal->raise();
}

std::string WeightStore::compare_digests() {
  std::string result;
  for (int first = 0; first < holders_.size(); first += replica_size_) {
    const std::string next = stored_.digest(first);
    if (first > 0 && next != result) fail<InvalidArgument>("the replicas hold different weights");
    result = next;
  }
  require_same(peers_, result, "hold different weights");
  return result;
}

}  // namespace lockstep::worker
