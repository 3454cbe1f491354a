#include "server/replies/sglang_format.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "server/replies/sglang_reply.h"

namespace lockstep::server {
namespace {

class SglangFormat final : public ReplyFormat {
 public:
  SglangFormat(std::vector<SglangItem> items, bool is_batch)
      : items_(std::move(items)),
        is_list_(is_batch || items_.front().n > 1),
        so_far_(items_.size()) {
    size_t samples = 0;
    for (const SglangItem& item : items_) {
      first_samples_.push_back(samples);
      samples += item.n;
    }
  }

  std::string whole(std::vector<News> all, const Usage& /*usage*/) override {
    std::vector<std::string> replies;
    for (const News& news : all) {
      for (const CompletionOutput& sample : news.output.outputs) {
        replies.push_back(
            sglang_reply(items_[news.query], news.output, sample, news.seconds).dump());
      }
    }
    return is_list_ ? fmt::format("[{}]", fmt::join(replies, ",")) : replies.front();
  }

  std::vector<std::string> events(News news) override {
    std::vector<int> changed(news.output.outputs.size());
    std::ranges::transform(news.output.outputs, changed.begin(), &CompletionOutput::index);
    News& all = so_far_[news.query];
    all.output.append(std::move(news.output));
    all.seconds = news.seconds;

    std::vector<std::string> events;
    for (const CompletionOutput& sample : all.output.outputs) {
      if (!std::ranges::binary_search(changed, sample.index)) continue;
      Json event = sglang_reply(items_[news.query], all.output, sample, all.seconds);
      if (is_list_) event.set("index", first_samples_[news.query] + sample.index);
      events.push_back(event.dump());
    }
    return events;
  }

  std::vector<std::string> last_events(const Usage& /*usage*/) override { return {}; }

 private:
  const std::vector<SglangItem> items_;
  const bool is_list_;
  std::vector<size_t> first_samples_;
  std::vector<News> so_far_;
};

}  // namespace

std::unique_ptr<ReplyFormat> sglang_format(std::vector<SglangItem> items, bool is_batch) {
  return std::make_unique<SglangFormat>(std::move(items), is_batch);
}

}  // namespace lockstep::server
