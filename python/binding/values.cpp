#include "binding/values.h"

#include "fields/request_fields.h"

namespace lockstep::python {
namespace {

Json convert_value(nb::handle value, int depth);

Json convert_integer(nb::handle value) {
  int64_t number = 0;
  if (!nb::try_cast(value, number)) fail<InvalidArgument>("an integer is out of range");
  return number;
}

Json convert_text(nb::handle value) {
  std::string text;
  if (!nb::try_cast(value, text)) fail<InvalidArgument>("a text is not valid Unicode");
  return text;
}

// JSON's keys are strings, and those of logit_bias are token ids.
Json convert_mapping(nb::handle value, int depth) {
  Json::Object members;
  for (const nb::handle item : value.attr("items")()) {
    const Json key = convert_value(nb::object(item[0]), depth);
    const std::string name = key.is_string() ? key.as_string() : key.dump();
    members.emplace_back(
        name, under_key(name, [&] { return convert_value(nb::object(item[1]), depth); }));
  }
  return members;
}

Json convert_value(nb::handle value, int depth) {
  PyObject* const object = value.ptr();
  if (value.is_none()) return nullptr;
  if (PyBool_Check(object)) return object == Py_True;
  if (PyLong_Check(object)) return convert_integer(value);
  if (PyFloat_Check(object)) return PyFloat_AsDouble(object);
  if (PyUnicode_Check(object)) return convert_text(value);
  if (++depth > Json::kMaxDepth)
    fail<InvalidArgument>("values nest deeper than the limit of {} levels", Json::kMaxDepth);
  for (const char* to_plain : {"tolist", "__fspath__", "__index__", "__float__"}) {
    if (nb::hasattr(value, to_plain)) return convert_value(value.attr(to_plain)(), depth);
  }
  if (nb::hasattr(value, "items")) return convert_mapping(value, depth);
  if (PyObject_CheckBuffer(object) != 0 || !nb::hasattr(value, "__iter__"))
    fail<InvalidArgument>("it cannot be of the type {}", nb::inst_name(value).c_str());
  Json::Array items;
  for (const nb::handle item : value) items.push_back(convert_value(item, depth));
  return items;
}

nb::object convert_json(const Json& value) {
  if (value.is_null()) return nb::none();
  if (value.is_bool()) return nb::bool_(value.as_bool());
  if (value.is_int()) return nb::int_(value.as_int());
  if (value.is_number()) return nb::float_(value.as_double());
  if (value.is_string()) return nb::cast(value.as_string());
  if (value.is_object()) return dict_of(value.as_object());
  nb::list items;
  for (const Json& item : value.as_array()) items.append(convert_json(item));
  return items;
}

}  // namespace

Json json_of(nb::handle value) { return convert_value(value, 0); }

nb::any object_of(const Json& value) { return nb::borrow<nb::any>(convert_json(value)); }

Dict dict_of(const Json::Object& members) {
  Dict dict;
  for (const auto& [key, member] : members) dict[nb::cast(key)] = convert_json(member);
  return dict;
}

}  // namespace lockstep::python
