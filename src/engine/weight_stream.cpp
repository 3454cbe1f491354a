// An update from a trainer in another process. The sender broadcasts a header and the values of
// each piece, then a last header, and all members gather the outcomes.

#include <algorithm>
#include <utility>

#include "base/os/log.h"
#include "base/range.h"
#include "lockstep/comm/group.h"
#include "lockstep/engine.h"
#include "models/model.h"
#include "weights/table/inspection.h"
#include "worker/peers/agreement.h"
#include "worker/peers/messages.h"

namespace lockstep {
namespace {

// All that a receiver holds at a time.
constexpr int64_t kPieceBytes = 16 << 20;

struct Header {
  enum class Kind : uint8_t { kPiece, kCommit, kAbandon };

  Kind kind = Kind::kPiece;
  weights::TensorPart part;
  Dtype dtype = Dtype::kF32;
  std::string cause;
};

void send(comm::Group& group, const Header& header) {
  group.broadcast_bytes(wire::encode(header), group.rank());
}

Header receive(comm::Group& group, int src) {
  return wire::decode<Header>(group.broadcast_bytes({}, src));
}

}  // namespace

WeightSender::~WeightSender() { abandon("the sender was dropped before its commit"); }

void WeightSender::put(const NamedTensor& tensor) {
  if (is_over_) fail<InvalidArgument>("this weight update is over");
  const weights::TensorPart whole = weights::describe_offer(models::name_rules(), tensor);
  const TensorView& values = tensor.values;
  // Before the header, after which the receivers expect the values.
  if (!group_.backend().device().reaches(values.device)) {
    fail<InvalidArgument>("{} is on {}, which the group's backend {} cannot read", tensor.name,
                          to_string(values.device), group_.backend_name());
  }
  const int64_t pieces = std::clamp<int64_t>(ceil_div(values.nbytes(), kPieceBytes), 1,
                                             std::max<int64_t>(values.shape[0], 1));
  for (int64_t piece = 0; piece < pieces; ++piece) {
    const Range rows = even_share(values.shape[0], pieces, piece);
    send(group_, {.part = {whole.name, whole.shape, whole.box.narrow(0, rows.begin, rows.size())},
                  .dtype = values.dtype});
    group_.broadcast(values.narrow(0, rows.begin, rows.size()), group_.rank());
  }
}

void WeightSender::commit() {
  if (std::exchange(is_over_, true)) fail<InvalidArgument>("this weight update is over");
  send(group_, {Header::Kind::kCommit});
  if (const auto refusal = worker::first_refusal(group_, std::nullopt)) refusal->raise();
}

void WeightSender::abandon(const std::string& cause) {
  if (std::exchange(is_over_, true)) return;
  try {
    send(group_, {.kind = Header::Kind::kAbandon, .cause = cause});
  } catch (const Error& error) {
    log::debug("the receivers have gone: {}", error.what());
  }
}

int64_t Engine::receive_weights(comm::Group& group, int src, const ControlOptions& options) {
  Header header = receive(group, src);  // Requests run until the sender begins.
  WeightUpdate update = begin_update(options);
  // After a refusal the rest is read and dropped, so that the group stays in step.
  std::optional<worker::Refusal> refusal;
  for (; header.kind == Header::Kind::kPiece; header = receive(group, src)) {
    const auto& [name, shape, box] = header.part;
    const comm::Tensor values = comm::Tensor::empty(header.dtype, box.extent, group.backend());
    group.broadcast(values, src);
    const NamedTensor piece{name, values, NamedTensor::Shard{shape, box.offset}};
    if (!refusal) refusal = worker::attempt([&] { update.put({&piece, 1}); });
  }
  if (header.kind == Header::Kind::kAbandon)
    fail<InvalidArgument>("the sender abandoned the update: {}", header.cause);

  int64_t version = 0;
  if (!refusal) refusal = worker::attempt([&] { version = update.commit(); });
  // A sender that dies now misses the news, but cannot undo the commit.
  worker::attempt([&] { worker::first_refusal(group, refusal); });
  if (refusal) refusal->raise();
  return version;
}

}  // namespace lockstep
