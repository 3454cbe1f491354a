#pragma once

#include "base/json.h"
#include "binding/binding.h"

/// Python's values as those of JSON, with no text between them, in which an infinity would be lost.
namespace lockstep::python {

/// Also takes tuples, sets, arrays, tensors and paths. Throws InvalidArgument, naming the key.
Json from_python(nb::handle value);
nb::object to_python(const Json& value);

}  // namespace lockstep::python
