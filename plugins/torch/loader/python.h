#pragma once

#include <string>

namespace lockstep::aten {

/// Imports torch and a vendor's package, and runs one statement after that. Such a package calls
/// into Python from its kernels, so a process that has no interpreter, as a worker doesn't, gets
/// one for good. Throws InvalidArgument with Python's error.
void import_vendor_package(const std::string& package, const std::string& statement);

}  // namespace lockstep::aten
