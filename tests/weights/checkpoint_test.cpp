#include "weights/files/checkpoint.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>
#include <sys/stat.h>

#include "base/os/io.h"
#include "support/expect_error.h"
#include "support/temp_dir.h"
#include "weights/files/safetensors.h"
#include "weights/hub/hub.h"

namespace lockstep::weights {
namespace {

namespace fs = std::filesystem;

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  int64_t begin, int64_t end) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, dtype,
                     shape, begin, end);
}

std::string safetensors(const std::string& entries, const std::string& data) {
  const std::string header = "{" + entries + "}";
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string one_tensor(const std::string& name, const std::string& four_bytes = "0123") {
  return safetensors(entry(name, "F32", "[1]", 0, 4), four_bytes);
}

const std::string kTwoTensors =
    safetensors(R"("__metadata__":{"format":"pt"},)" + entry("b", "BF16", "[2,2]", 4, 12) + "," +
                    entry("a", "F32", "[]", 0, 4) + "," + entry("none", "F16", "[0,3]", 4, 4),
                "AAAAb0b1b2b3");

std::string read(const Checkpoint& checkpoint, const char* name, int64_t first, size_t bytes) {
  std::string out(bytes, '\0');
  checkpoint.read(checkpoint.tensors().at(name), first, std::as_writable_bytes(std::span(out)));
  return out;
}

class CheckpointTest : public testing::Test {
 protected:
  void write_index(const std::string& weight_map) const {
    dir_.write(kShardIndexFile, R"({"weight_map":{)" + weight_map + "}}");
  }

  void expect_refused(const std::string& cause) const {
    EXPECT_ERROR(Checkpoint{dir_.path()}, ModelError, cause);
  }

  TempDir dir_;
};

TEST_F(CheckpointTest, ReadsPartsOfTensors) {
  dir_.write(kWeightsFile, kTwoTensors);
  const Checkpoint checkpoint(dir_.path());
  EXPECT_EQ(checkpoint.tensors().size(), 3);
  EXPECT_EQ(checkpoint.tensors().at("b").shape, (Shape{2, 2}));
  EXPECT_EQ(checkpoint.tensors().at("b").dtype, Dtype::kBF16);
  EXPECT_EQ(read(checkpoint, "a", 0, 4), "AAAA");
  EXPECT_EQ(read(checkpoint, "b", 1, 4), "b1b2");
  EXPECT_ERROR(read(checkpoint, "a", 0, 8), Error, "inside its tensor");

  fs::resize_file(dir_.path() / kWeightsFile, kTwoTensors.size() - 1);
  EXPECT_ERROR(read(checkpoint, "b", 0, 8), ModelError, "truncated while");
}

TEST_F(CheckpointTest, ReadsShardsThroughLinks) {
  const TempDir blobs;
  blobs.write("blob", one_tensor("a", "AAAA"));
  fs::create_symlink(blobs.path() / "blob", dir_.path() / "1");
  dir_.write("2", one_tensor("b", "BBBB"));
  write_index(R"("b":"2","a":"1")");
  const Checkpoint checkpoint(dir_.path());
  EXPECT_EQ(read(checkpoint, "a", 0, 4), "AAAA");
  EXPECT_EQ(read(checkpoint, "b", 0, 4), "BBBB");
}

TEST_F(CheckpointTest, RefusesEveryTruncation) {
  for (size_t size = 0; size < kTwoTensors.size(); ++size) {
    dir_.write(kWeightsFile, kTwoTensors.substr(0, size));
    expect_refused("model.safetensors: truncated");
  }
}

TEST_F(CheckpointTest, RefusesDamagedFiles) {
  const std::string first = entry("a", "F32", "[1]", 0, 4) + ",";
  const std::pair<std::string, std::string> cases[] = {
      {one_tensor("a") + "x", "too long"},
      {"<!DOCTYPE html><html></html>", "not in safetensors format"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {safetensors("oops", ""), "invalid JSON"},
      {safetensors(R"("a":{"dtype":"F32"})", ""), "tensor a: \"shape\" is missing"},
      {safetensors(entry("a", "F8_E5M2", "[4]", 0, 4), "0123"), "\"F8_E5M2\" is not supported"},
      {safetensors(entry("a", "I8", "[4]", 0, 4), "0123"), "tensor a is int8"},
      {safetensors(entry("a", "F32", "[2]", 0, 4), "0123"), "takes 8 bytes"},
      {safetensors(entry("a", "F32", "[-1,-1]", 0, 4), "0123"), "shape holds -1"},
      {safetensors(entry("a", "F32", "[4294967296,4294967296]", 0, 0), ""), "too large"},
      {safetensors(entry("a", "F32", "[1,1,1,1,1,1,1,1,1]", 0, 4), "0123"), "9 dimensions"},
      {safetensors(first + entry("b", "F32", "[1]", 2, 6), "012345"), "overlaps"},
      {safetensors(first + entry("b", "F16", "[1]", 6, 8), "01234567"), "leaves a gap"},
      {safetensors(first + entry("a", "F32", "[1]", 4, 8), "01234567"), "listed twice"},
  };
  for (const auto& [content, cause] : cases) {
    dir_.write(kWeightsFile, content);
    expect_refused(cause);
  }
}

TEST_F(CheckpointTest, RefusesAnIndexThatDisagreesWithItsShards) {
  dir_.write("1", one_tensor("a"));
  dir_.write("2", one_tensor("b"));
  dir_.write("copy", one_tensor("a"));
  dir_.write("both", kTwoTensors);
  ASSERT_EQ(::mkfifo((dir_.path() / "pipe").c_str(), 0600), 0);
  const std::pair<std::string, std::string> cases[] = {
      {R"("a":"1","b":"3")", "3: No such file"},
      {R"("a":"2","b":"1")", "puts tensor a in 2"},
      {R"("a":"1","c":"1")", "puts tensor c in 1"},
      {R"("a":"both")", "holds tensor b"},
      {R"("a":"1","b":"copy")", "tensor a is in both"},
      {R"("a":"1","a":"1")", "listed twice"},
      {R"("a":"pipe")", "not a regular file"},
      {R"("a":7)", "expected a string"},
      {R"("a":"x/../../1")", "outside the model's folder"},
      {R"("a":"..\u0000")", "outside the model's folder"},
      {fmt::format(R"("a":"{}/1")", dir_.path().string()), "outside the model's folder"},
  };
  for (const auto& [weight_map, cause] : cases) {
    write_index(weight_map);
    expect_refused(cause);
  }
}

TEST_F(CheckpointTest, TakesASingleFileBesideAnIndexUnlessTheShardsDiffer) {
  dir_.write(kWeightsFile, one_tensor("a", "AAAA"));
  write_index(R"("a":"1")");
  EXPECT_EQ(read(Checkpoint(dir_.path()), "a", 0, 4), "AAAA");
  dir_.write("1", one_tensor("a", "AAAA"));
  EXPECT_EQ(read(Checkpoint(dir_.path()), "a", 0, 4), "AAAA");
  dir_.write("1", one_tensor("a", "AAAB"));
  expect_refused("holds two checkpoints");
  write_index(R"("a":"1","b":"2")");
  expect_refused("holds two checkpoints");
}

TEST_F(CheckpointTest, ReadsTheFileThatTheConfigNames) {
  const auto name = [&](const std::string& file) {
    dir_.write("config.json", R"({"transformers_weights":")" + file + "\"}");
  };
  dir_.write(kWeightsFile, one_tensor("a", "AAAA"));
  dir_.write("other.safetensors", one_tensor("a", "BBBB"));
  dir_.write("other.safetensors.index.json", R"({"weight_map":{"a":"other.safetensors"}})");
  for (const char* file : {"other.safetensors", "other.safetensors.index.json"}) {
    name(file);
    EXPECT_EQ(read(Checkpoint(dir_.path()), "a", 0, 4), "BBBB");
  }
  for (const char* file : {"../other.safetensors", "adapter_model.bin"}) {
    name(file);
    expect_refused("transformers_weights is");
  }
}

TEST_F(CheckpointTest, TellsAShardThatWasReplacedFromOneThatWasWrittenTo) {
  dir_.write("1", one_tensor("a", "AAAA"));
  dir_.write("2", one_tensor("b", "BBBB"));
  write_index(R"("a":"1","b":"2")");
  const Checkpoint checkpoint(dir_.path());
  EXPECT_EQ(Checkpoint(dir_.path()).identity(), checkpoint.identity());

  replace_file(dir_.path() / "1", one_tensor("a", "aaaa"));
  EXPECT_NE(Checkpoint(dir_.path()).identity(), checkpoint.identity());
  EXPECT_ERROR(checkpoint.stamps().check_unchanged(), ModelError, "1 changed while");
  checkpoint.check_not_written();
  EXPECT_EQ(read(checkpoint, "a", 0, 4), "AAAA");

  dir_.write("2", one_tensor("b", "bbbb"));
  EXPECT_ERROR(checkpoint.check_not_written(), ModelError, "2: changed while");
}

TEST_F(CheckpointTest, SaysWhatAFolderHasInsteadOfWeights) {
  expect_refused("has neither model.safetensors nor");
  dir_.write("pytorch_model.bin", "");
  expect_refused("convert pytorch_model.bin");
  dir_.write("model-00001-of-00002.safetensors", "");
  expect_refused("model-00001-of-00002.safetensors cannot be used");
}

TEST_F(CheckpointTest, ResolvesAFolderToItselfAndNamesAMistypedOne) {
  dir_.write("config.json", "{}");
  EXPECT_EQ(resolve_model(dir_.path(), ModelFiles::kAll), dir_.path());
  EXPECT_ERROR(resolve_model(dir_.path() / "typo", ModelFiles::kAll), ModelError,
               "typo\": No such file");
  EXPECT_ERROR(resolve_model("./typo", ModelFiles::kAll), ModelError, "No such file");
  EXPECT_ERROR(resolve_model(dir_.path() / "config.json", ModelFiles::kAll), ModelError,
               "give the model's folder");
}

RC_GTEST_PROP(SafetensorsHeader, IsRefusedOrCoversItsDataExactly, ()) {
  std::string json = kTwoTensors.substr(kHeaderPrefixBytes, parse_header_length(kTwoTensors));
  // Digits, so that most edits leave valid JSON and reach the checks behind the parser.
  for (int edits = *rc::gen::inRange(1, 4); edits > 0; --edits) {
    const size_t from = *rc::gen::resize(100, rc::gen::inRange<size_t>(0, json.size()));
    const size_t digit = std::min(json.find_first_of("0123456789", from), json.size() - 1);
    json.replace(digit, 1, *rc::gen::element("0", "1", "2", "4", "-", "9223372036854775807"));
  }
  SafetensorsHeader header;
  try {
    header = parse_header(json);
  } catch (const InvalidArgument&) {
    return;
  }
  int64_t covered = 0;
  for (const HeaderEntry& tensor : header.entries) {
    RC_ASSERT(tensor.begin == covered);
    covered += tensor.shape.numel() * static_cast<int64_t>(size_of(tensor.dtype));
  }
  RC_ASSERT(covered == header.data_bytes);
}

}  // namespace
}  // namespace lockstep::weights
