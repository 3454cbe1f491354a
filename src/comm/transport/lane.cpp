#include "comm/transport/lane.h"

#include "base/error.h"

namespace lockstep::comm {

Lane::Lane(Fabric& fabric, std::vector<Party> parties, size_t outbox_bytes, int tag)
    : fabric_(fabric),
      parties_(std::move(parties)),
      outbox_bytes_(outbox_bytes),
      section_bytes_(outbox_bytes / parties_.size() / kHeaderBytes * kHeaderBytes),
      tag_(tag) {
  while (member(self_) != fabric.channel().rank()) ++self_;
}

void Lane::publish(const Stamp& stamp, bool more, Layout layout, std::span<const size_t> lengths) {
  ++round_;
  stamp_ = stamp;
  more_ = more;
  std::byte* const outbox = box(self_, round_);
  write_header(outbox, stamp, more);
  for (int party = 0; party < size(); ++party) {
    if (party == self_) continue;
    if (fabric_.is_near(member(party))) {
      fabric_.notify(member(party));
      continue;
    }
    std::byte* const message = outbox + offset(layout, party);
    if (message != outbox) write_header(message, stamp, more);
    require_presence(
        fabric_.start_recv(member(party), tag_, {parties_[party].memory, outbox_bytes_}) &&
            fabric_.start_send(member(party), tag_, {message, kHeaderBytes + lengths[party]}),
        party);
  }
}

Lane::Round Lane::collect() {
  Round round{.more = more_};
  uint64_t balance = stamp_.balance;
  Channel::Wait wait(fabric_.channel());
  for (int party = 0; party < size(); ++party) {
    if (party == self_) continue;
    const Header& header = hear(wait, party);
    round.in_step = round.in_step && header.stamp.signature == stamp_.signature;
    round.more = round.more || header.more != 0;
    balance += header.stamp.balance;
  }
  round.in_step = round.in_step && balance == 0;
  return round;
}

void Lane::write_header(std::byte* at, const Stamp& stamp, bool more) const {
  Header& header = *reinterpret_cast<Header*>(at);
  header.more = more ? 1 : 0;
  header.stamp = stamp;
  header.round = round_;
}

const Lane::Header& Lane::hear(Channel::Wait& wait, int party) {
  const int peer = member(party);
  if (!fabric_.is_near(peer)) {
    require_presence(fabric_.finish_recv(wait, peer, tag_) && fabric_.finish_send(wait, peer, tag_),
                     party);
    return *reinterpret_cast<const Header*>(parties_[party].memory);
  }
  const Header& header = *reinterpret_cast<const Header*>(box(party, round_));
  require_presence(fabric_.await(wait, peer, [&] { return header.round == round_; }), party);
  return header;
}

void Lane::require_presence(bool present, int party) const {
  if (present) return;
  fail<CommError>("{} has closed a group in which {} still needs it",
                  fabric_.channel().describe(member(party)),
                  fabric_.channel().describe(member(self_)));
}

}  // namespace lockstep::comm
