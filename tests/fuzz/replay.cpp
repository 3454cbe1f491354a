// Runs a target on each file of a folder, without libFuzzer.

#include <filesystem>
#include <set>

#include "base/os/file.h"
#include "fuzz/target.h"

int main(int argc, char** argv) {
  namespace fs = std::filesystem;
  lockstep::fuzz::require(argc == 2, "the one argument is a folder of inputs");
  const std::set<fs::path> files(fs::directory_iterator(argv[1]), {});
  lockstep::fuzz::require(!files.empty(), "the folder holds inputs");
  for (const fs::path& file : files) {
    std::fprintf(stderr, "%s\n", file.c_str());
    const std::string input = lockstep::read_file(file).value();
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
  }
}
