#include "comm/groups/message_queue.h"

#include <cstring>

#include "base/error.h"
#include "base/range.h"
#include "comm/control/setup.h"
#include "comm/world/world.h"

namespace lockstep::comm {

MessageQueue::Impl::Impl(Setup& setup, Fabric::Plan plan, std::string name,
                         const QueueOptions& options)
    : name_(std::move(name)),
      slots_(options.slots),
      slot_bytes_(options.slot_bytes),
      slot_stride_(round_up(sizeof(SlotHeader) + slot_bytes_, kFalseSharingRange)),
      channel_(setup.watcher(), setup.next_id(),
               options.has_deadline ? Channel::Patience::kTimeout : Channel::Patience::kWhileAlive,
               [this] { return "queue " + name_; }) {
  if (options.slots < 1 || options.slots > 1 << 16 || slot_bytes_ < 1 || slot_bytes_ > 1 << 30) {
    fail<InvalidArgument>("a queue has 1 to 65536 slots of 1 byte to 1 GiB, not {} of {} bytes",
                          options.slots, slot_bytes_);
  }
  setup.agree_on(fmt::format("a queue with {} slots of {} bytes", slots_, slot_bytes_));
  plan.star = true;
  fabric_.emplace(setup, channel_, std::move(plan));
  fabric_->connect(setup, fabric_->near().size() * sizeof(Position) + slots_ * slot_stride_, 0);
  if (fabric_->is_near(kWriter)) return;
  for (uint64_t i = 0; i < slots_; ++i) post_receive();
}

std::atomic<uint64_t>& MessageQueue::Impl::position_of(int member) const {
  return reinterpret_cast<Position*>(fabric_->shared_memory())[fabric_->near_index(member)].slots;
}

std::byte* MessageQueue::Impl::slot(uint64_t position) const {
  std::byte* const ring = fabric_->shared_memory() + fabric_->near().size() * sizeof(Position);
  return ring + position % slots_ * slot_stride_;
}

void MessageQueue::Impl::write(std::string_view message) {
  if (channel_.rank() != kWriter) fail<InvalidArgument>("this rank reads queue {}", name_);
  const std::lock_guard lock(mutex_);
  try {
    channel_.throw_if_stopped();
    for (int reader = 1; reader < channel_.size(); ++reader) {
      require_reader(!channel_.has_left(reader), reader);
    }
    do {
      write_slot(message);
      message.remove_prefix(std::min(message.size(), slot_bytes_));
    } while (!message.empty());
    channel_.set_progress(position_);
  } catch (const CommError& error) {
    fail<CommError>("writing to queue {}: {}", name_, error.what());
  }
}

void MessageQueue::Impl::write_slot(std::string_view rest) {
  Channel::Wait wait(channel_);
  const std::span near_readers = std::span(fabric_->near()).subspan(1);
  for (const int reader : near_readers) {
    const std::atomic<uint64_t>& read = position_of(reader);
    require_reader(fabric_->await(wait, reader, [&] { return read + slots_ > position_; }), reader);
  }

  std::byte* const start = slot(position_);
  const SlotHeader header{rest.size()};
  std::memcpy(start, &header, sizeof header);
  const size_t length = rest.copy(reinterpret_cast<char*>(start + sizeof header), slot_bytes_);
  position_of(kWriter) = ++position_;
  for (const int reader : near_readers) fabric_->notify(reader);

  for (const int reader : fabric_->far()) {
    require_reader(fabric_->start_send(reader, kTag, {start, sizeof header + length}), reader);
  }
  for (const int reader : fabric_->far()) {
    require_reader(fabric_->finish_send(wait, reader, kTag), reader);
  }
}

void MessageQueue::Impl::require_reader(bool present, int reader) const {
  if (!present) fail<CommError>("{} has closed it", channel_.describe(reader));
}

std::optional<std::string> MessageQueue::Impl::read() {
  if (channel_.rank() == kWriter) fail<InvalidArgument>("this rank writes queue {}", name_);
  const std::lock_guard lock(mutex_);
  try {
    channel_.throw_if_stopped();
    return read_message();
  } catch (const CommError& error) {
    if (closed_ && !channel_.watcher().failure()) return std::nullopt;
    fail<CommError>("reading from queue {}: {}", name_, error.what());
  }
}

std::optional<std::string> MessageQueue::Impl::read_message() {
  std::string message;
  while (await_slot()) {
    const std::byte* const start = slot(position_);
    SlotHeader header;
    std::memcpy(&header, start, sizeof header);
    message.reserve(message.size() + header.remaining);
    message.append(reinterpret_cast<const char*>(start + sizeof header),
                   std::min<size_t>(header.remaining, slot_bytes_));
    free_slot();
    if (header.remaining <= slot_bytes_) return message;
  }
  if (channel_.final_progress(kWriter) > position_) {
    fail<CommError>("{} closed it before its last messages had arrived",
                    channel_.describe(kWriter));
  }
  return std::nullopt;
}

bool MessageQueue::Impl::await_slot() {
  Channel::Wait wait(channel_);
  if (!fabric_->is_near(kWriter)) {
    return posted_ > position_ && fabric_->finish_recv(wait, kWriter, kTag);
  }
  const std::atomic<uint64_t>& written = position_of(kWriter);
  return fabric_->await(wait, kWriter, [&] { return written > position_; });
}

void MessageQueue::Impl::free_slot() {
  position_of(channel_.rank()) = ++position_;
  if (fabric_->is_near(kWriter)) {
    fabric_->notify(kWriter);
  } else if (!channel_.has_left(kWriter)) {
    post_receive();
  }
}

void MessageQueue::Impl::post_receive() {
  if (fabric_->start_recv(kWriter, kTag, {slot(posted_), slot_stride_})) ++posted_;
}

void MessageQueue::Impl::close(const std::string& reason) {
  closed_ = true;
  channel_.stop(reason);
  const std::lock_guard lock(mutex_);
  fabric_.reset();
}

MessageQueue::MessageQueue(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

MessageQueue::MessageQueue(World& world, int writer, const std::vector<int>& readers,
                           const std::string& name, const QueueOptions& options) {
  std::vector<int> ranks = {writer};
  ranks.insert(ranks.end(), readers.begin(), readers.end());
  World::Impl& context = *world.impl_;
  context.make(ranks, "queue " + name, [&](Setup& setup) {
    setup.agree_on("queue " + name);
    impl_ = context.create<Impl>(setup, Fabric::Plan{"auto", context.address()}, name, options);
  });
}

MessageQueue::MessageQueue(MessageQueue&&) noexcept = default;
MessageQueue& MessageQueue::operator=(MessageQueue&&) noexcept = default;
MessageQueue::~MessageQueue() = default;

void MessageQueue::write(std::string_view message) { impl_->write(message); }
std::optional<std::string> MessageQueue::read() { return impl_->read(); }
void MessageQueue::close() { impl_->close("it was closed on this rank"); }

}  // namespace lockstep::comm
