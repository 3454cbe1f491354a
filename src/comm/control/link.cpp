#include "comm/control/link.h"

#include "base/os/socket.h"
#include "base/wire.h"

namespace lockstep::comm {

// The descriptor goes beside the bytes.
void wire_fields(auto& archive, Parcel& m) {
  archive(m.serial, m.refusal, m.content, m.has_attachment);
}

void Link::send(Message message) {
  Fd attachment;
  if (auto* parcel = std::get_if<Parcel>(&message)) {
    attachment = std::move(parcel->attachment);
    parcel->has_attachment = static_cast<bool>(attachment);
  }
  // Encoding twice puts the length first.
  output_.push_back({wire::encode(wire::encode(message)), std::move(attachment)});
  flush();
}

void Link::flush() {
  for (; !output_.empty(); output_.pop_front()) {
    Frame& frame = output_.front();
    const size_t sent = net::send_some(socket_, frame.bytes, frame.attachment.get());
    if (sent > 0) frame.attachment.reset();
    frame.bytes.erase(0, sent);
    if (!frame.bytes.empty()) return;
  }
}

std::optional<Message> Link::receive(size_t max_bytes) {
  while (true) {
    if (std::optional<Message> message = parse_frame(max_bytes)) return message;
    net::Received received = net::receive_some(socket_, input_);
    closed_by_peer_ = closed_by_peer_ || received.closed;
    if (received.count == 0) return std::nullopt;
    if (received.attachment) attachments_.push_back(std::move(received.attachment));
  }
}

std::optional<Message> Link::parse_frame(size_t max_bytes) {
  constexpr size_t kPrefix = sizeof(uint64_t);
  const std::string_view bytes = input_;
  if (bytes.size() < kPrefix) return std::nullopt;
  const auto length = wire::decode<uint64_t>(bytes.substr(0, kPrefix));
  if (length > max_bytes) fail("a control message claims to be {} bytes long", length);
  if (bytes.size() < kPrefix + length) return std::nullopt;

  auto message = wire::decode<Message>(bytes.substr(kPrefix, length));
  input_.erase(0, kPrefix + length);
  auto* parcel = std::get_if<Parcel>(&message);
  // The kernel drops an attachment if this process has run out of descriptors.
  if (parcel != nullptr && parcel->has_attachment && !attachments_.empty()) {
    parcel->attachment = std::move(attachments_.front());
    attachments_.pop_front();
  }
  return message;
}

}  // namespace lockstep::comm
