#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/os/report_file.h"
#include "cli/batch/job_options.h"

/// Keeps a job from destroying a file. The checks throw InvalidArgument.
namespace lockstep::cli {

inline constexpr ReportKind kStatsFile{"a job's statistics", "{\n  \"rows\":"};

/// The files that a job reads and writes. Each may have one role, under whatever name.
class JobFiles {
 public:
  /// Also checks that the job's files can be written.
  JobFiles(const GenerateOptions& options, const EngineOptions& engine);

  /// For those that are known only once the model is loaded.
  void check_spared(const std::vector<std::filesystem::path>& model_files) const;

 private:
  struct Role {
    const char* name;
    std::string path;
  };

  void add_output(const std::string& path, bool resume);
  void add_written(const char* role, const std::string& path);
  void check_free(const Role& role) const;

  std::vector<Role> written_;
};

}  // namespace lockstep::cli
