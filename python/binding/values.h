#pragma once

#include "base/json/json.h"
#include "binding/binding.h"

/// Converts between Python's values and Json directly, since JSON text cannot hold an infinity.
namespace lockstep::python {

/// Also takes tuples, sets, arrays, tensors and paths. Throws InvalidArgument, naming the key.
Json json_of(nb::handle value);
nb::any object_of(const Json& value);

using Dict = nb::typed<nb::dict, nb::str, nb::any>;
Dict dict_of(const Json::Object& members);

}  // namespace lockstep::python
