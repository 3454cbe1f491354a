#pragma once

#include "base/json/json.h"
#include "binding/binding.h"

/// Python's values as those of JSON, with no text between them, in which an infinity would be lost.
namespace lockstep::python {

/// Also takes tuples, sets, arrays, tensors and paths. Throws InvalidArgument, naming the key.
Json json_of(nb::handle value);
nb::object object_of(const Json& value);

}  // namespace lockstep::python
