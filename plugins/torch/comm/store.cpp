#include <algorithm>

#include "comm/process_group.h"

namespace lockstep::aten {
namespace {

// The library ends its waits, at the timeout or when the job fails.
class StoreAdapter final : public c10d::Store {
 public:
  using Bytes = std::vector<uint8_t>;
  using Keys = std::vector<std::string>;

  explicit StoreAdapter(std::shared_ptr<lockstep::Store> store) : store_(std::move(store)) {}

  c10::intrusive_ptr<c10d::Store> clone() override {
    return c10::make_intrusive<StoreAdapter>(store_);
  }

  void set(const std::string& key, const Bytes& value) override { store_->set(key, text(value)); }
  Bytes get(const std::string& key) override { return bytes(store_->get(key)); }
  int64_t add(const std::string& key, int64_t amount) override { return store_->add(key, amount); }
  bool deleteKey(const std::string& key) override { return store_->remove(key); }

  void append(const std::string& key, const Bytes& value) override {
    store_->append(key, text(value));
  }

  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& desired) override {
    return bytes(store_->compare_set(key, text(expected), text(desired)));
  }

  // NCCL's monitor polls for signals long after the rank that serves the store may have left.
  bool check(const Keys& keys) override {
    try {
      return std::ranges::all_of(keys, [&](const auto& key) { return store_->contains(key); });
    } catch (const CommError&) {
      return false;
    }
  }

  void wait(const Keys& keys) override {
    for (const std::string& key : keys) store_->get(key);
  }
  void wait(const Keys& keys, const std::chrono::milliseconds& /*timeout*/) override { wait(keys); }

  int64_t getNumKeys() override { throw Error("the job's store doesn't count a group's keys"); }

 private:
  static std::string text(const Bytes& value) { return {value.begin(), value.end()}; }
  static Bytes bytes(const std::string& value) { return {value.begin(), value.end()}; }

  std::shared_ptr<lockstep::Store> store_;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> adapt_store(const BackendRequest& request) {
  return c10::make_intrusive<StoreAdapter>(request.store);
}

}  // namespace lockstep::aten
