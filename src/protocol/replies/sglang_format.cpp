#include "protocol/replies/sglang_format.h"

#include <algorithm>

namespace lockstep::protocol {
namespace {

class SglangFormat final : public ReplyFormat {
 public:
  SglangFormat(std::vector<SglangItem> items, bool is_batch, VersionLabel label)
      : items_(std::move(items)),
        label_(std::move(label)),
        is_list_(is_batch || items_.front().n > 1),
        so_far_(items_.size()) {
    size_t samples = 0;
    for (const SglangItem& item : items_) {
      first_samples_.push_back(samples);
      samples += item.n;
    }
  }

  std::string whole_part(News news, const Usage& /*usage*/) override {
    const CompletionOutput sample = std::move(news.output.outputs.front());
    news.output.outputs.clear();
    const size_t query = news.query;
    if (sample.index == 0) so_far_[query] = std::move(news);
    const char* before = query > 0 || sample.index > 0 ? "," : is_list_ ? "[" : "";
    const News& all = so_far_[query];
    return before + sglang_reply(items_[query], all.output, sample, all.seconds, label_).dump();
  }

  std::string whole_end() const override {
    if (items_.empty()) return "[]";
    return is_list_ ? "]" : "";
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
      Json event = sglang_reply(items_[news.query], all.output, sample, all.seconds, label_);
      if (is_list_) event.set("index", first_samples_[news.query] + sample.index);
      events.push_back(event.dump());
    }
    return events;
  }

  std::vector<std::string> last_events(const Usage& /*usage*/) override { return {}; }
  bool repeats_samples() const override { return true; }
  int64_t bytes() const override {
    return std::ssize(items_) * int64_t{sizeof(News) + sizeof(SglangItem)};
  }

 private:
  const std::vector<SglangItem> items_;
  const VersionLabel label_;
  const bool is_list_;
  std::vector<size_t> first_samples_;
  std::vector<News> so_far_;
};

}  // namespace

std::unique_ptr<ReplyFormat> sglang_format(std::vector<SglangItem> items, bool is_batch,
                                           VersionLabel label) {
  return std::make_unique<SglangFormat>(std::move(items), is_batch, std::move(label));
}

}  // namespace lockstep::protocol
