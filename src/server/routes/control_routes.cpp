#include "protocol/requests/control_fields.h"
#include "server/http/target.h"
#include "server/routes/routes.h"

namespace lockstep::server {
namespace {

constexpr std::string_view kNeutralInDiskUpdates = R"({
  "load_format": ["auto", "safetensors"], "flush_cache": [true, false], "is_async": [false],
  "keep_pause": [false], "recapture_cuda_graph": [false], "torch_empty_cache": [false]})";
constexpr size_t kMaxVersionNameBytes = 256;

ControlOptions read_mode(Fields& fields, const Exchange& exchange, const char* fallback) {
  const std::string mode = fields.text("mode").value_or(fallback);
  // With SGLang's in_place, a sample would go on with KV of the old weights.
  const bool keeps = mode == "retract" || mode == "in_place";
  return {protocol::parse_running("mode", keeps ? "keep" : mode), give_up_with(exchange)};
}

std::string read_name(Fields& fields, std::string_view key) {
  fields.require(key);
  return *fields.text(key);
}

// Empty if the body is. A chunked one shows that only when it is read.
SafetensorsReader::Read body_reader(Exchange& exchange, EventLoop& loop) {
  const auto read = std::bind_front(&Exchange::read_blocking, &exchange, std::ref(loop));
  std::byte first{};
  if (read(std::span(&first, 1)) == 0) return {};
  return [read, first, is_first = true](std::span<std::byte> buffer) mutable -> size_t {
    if (!std::exchange(is_first, false)) return read(buffer);
    buffer.front() = first;
    return 1;
  };
}

UploadPart read_upload(Fields& fields, Exchange& exchange, EventLoop& loop) {
  UploadPart part{fields.flag("begin"), fields.flag("more"), fields.integer("update_id"),
                  read_mode(fields, exchange, "finish")};
  fields.refuse_others();
  part.read = body_reader(exchange, loop);
  return part;
}

/// Each method runs on the control thread.
class Controls {
 public:
  using Call = void (Controls::*)(Fields&, const Exchange&);

  explicit Controls(Services& services)
      : services_(services), engine_(services.engine), uploads_(services.uploads) {}

  Json run(Call call, Fields& fields, const Exchange& exchange) {
    (this->*call)(fields, exchange);
    return describe_success(services_);
  }

  // vLLM's default. The cache is cleared by each update, so clear_cache is off unless asked for.
  void pause(Fields& fields, const Exchange& exchange) {
    const bool waits = fields.flag("wait_for_inflight_requests");
    const ControlOptions options = read_mode(fields, exchange, waits ? "finish" : "abort");
    const bool clears_cache = fields.flag("clear_cache");
    fields.refuse_others();
    services_.broadcasts.begin_anew("a pause began");
    services_.gate.pause(options);
    if (clears_cache) engine_.reset_prefix_cache();
  }

  void resume(Fields& fields, const Exchange& /*exchange*/) {
    fields.skip({"torch_empty_cache"});
    fields.refuse_others();
    services_.broadcasts.resume();
  }

  void reset_prefix_cache(Fields& fields, const Exchange& /*exchange*/) {
    fields.refuse_others();
    if (!services_.broadcasts.is_open())
      engine_.reset_prefix_cache();  // Its end empties the cache.
  }

  void name_version(Fields& fields, const Exchange& /*exchange*/) {
    fields.require("new_version");
    const std::string name = *read_version_name(fields, "new_version");
    const bool is_updating = services_.broadcasts.is_open();
    const bool aborts = fields.flag("abort_all_requests", !is_updating);
    fields.refuse_others();
    if (aborts && is_updating)
      fail<InvalidArgument>("abort_all_requests cannot act during an update; POST /abort_request");
    // An update with no tensors changes nothing.
    if (aborts)
      engine_.begin_update({RunningRequests::kAbort}).abandon("it only named the version");
    services_.broadcasts.name_version(name);
  }

  void sleep(Fields& fields, const Exchange& exchange) {
    sleep_at(protocol::parse_sleep_level(fields.take("level")), fields, exchange);
  }

  void release_memory(Fields& fields, const Exchange& exchange) { sleep_at(2, fields, exchange); }

  void wake_up(Fields& fields, const Exchange& /*exchange*/) {
    const MemoryTags tags = protocol::parse_memory_tags(fields.take("tags"));
    fields.refuse_others();
    engine_.wake_up(tags);
  }

  void update_from_disk(Fields& fields, const Exchange& exchange) {
    const std::string path = read_name(fields, "model_path");
    const bool aborts = fields.flag("abort_all_requests");
    const ControlOptions options = read_mode(fields, exchange, aborts ? "abort" : "finish");
    const std::string revision = fields.text("revision").value_or("main");
    const std::optional<std::string> name = read_version_name(fields, "weight_version");
    fields.allow_neutral(Json::parse(kNeutralInDiskUpdates));
    fields.refuse_others();
    services_.version_names.name_next(
        name, [&] { engine_.update_weights_from_disk(path, options, revision); });
  }

  // Loading under a name that is taken replaces that adapter, whatever load_inplace says.
  Json load_adapter(Fields& fields, const Exchange& exchange) {
    const std::string name = read_name(fields, "lora_name");
    const std::string path = read_name(fields, "lora_path");
    const ControlOptions options = read_mode(fields, exchange, "finish");
    fields.flag("load_inplace");
    fields.refuse_others();
    if (name == services_.options.model_name)
      fail<InvalidArgument>("an adapter cannot have the name of the base model");
    return success_with("adapter_version", engine_.load_adapter(name, path, options));
  }

  void remove_adapter(Fields& fields, const Exchange& exchange) {
    const std::string name = read_name(fields, "lora_name");
    const ControlOptions options = read_mode(fields, exchange, "finish");
    fields.refuse_others();
    engine_.remove_adapter(name, options);
  }

  Json digest(Fields& fields) {
    fields.refuse_others();
    const std::string digest = engine_.weights_digest();
    return Json::Object{{"digest", digest}, {"weight_version", engine_.weight_version()}};
  }

  Json upload(const Json& arguments, Exchange& exchange) {
    Fields fields(arguments);
    UploadPart part;
    try {
      part = read_upload(fields, exchange, services_.loop);
    } catch (const std::exception&) {
      if (arguments["update_id"] == uploads_.id()) uploads_.abandon("one of its uploads failed");
      throw;
    }
    return success_with("update_id", uploads_.put(part));
  }

  Json abandon_upload(Fields& fields) {
    const int id = fields.integer("update_id").value_or(uploads_.id());
    fields.refuse_others();
    if (id == uploads_.id()) uploads_.abandon("its client gave it up");
    return describe_success(services_);
  }

 private:
  void sleep_at(int level, Fields& fields, const Exchange& exchange) {
    const MemoryTags tags = protocol::parse_memory_tags(fields.take("tags"));
    const ControlOptions options = read_mode(fields, exchange, "finish");
    fields.refuse_others();
    engine_.sleep(level, tags, options);
  }

  Json success_with(std::string_view key, int64_t value) const {
    Json reply = describe_success(services_);
    reply.set(key, value);
    return reply;
  }

  Services& services_;
  Engine& engine_;
  WeightUploads& uploads_;
};

// On the loop, so that it can end the requests that another control call is waiting for.
void abort_requests(GenerationQueue& queue, Exchange& exchange, const std::string& body) {
  const Json arguments = parse_arguments(exchange.head().target, body);
  Fields fields(arguments);
  const std::optional<std::string> id = fields.text("rid");
  const bool aborts_all = fields.flag("abort_all");
  fields.refuse_others();
  if (!id && !aborts_all) fail<InvalidArgument>("give rid or abort_all");
  const int aborted = queue.abort(aborts_all ? std::nullopt : id);
  exchange.reply({.body = Json(Json::Object{{"success", true}, {"aborted", aborted}}).dump()});
}

struct ControlRoute {
  const char* path;
  Controls::Call call;
  Executor& (ControlTurns::*lane)() = &ControlTurns::calls;
};

constexpr ControlRoute kCalls[] = {
    {"/pause", &Controls::pause, &ControlTurns::pauses},
    {"/pause_generation", &Controls::pause, &ControlTurns::pauses},
    {"/resume", &Controls::resume, &ControlTurns::pauses},
    {"/continue_generation", &Controls::resume, &ControlTurns::pauses},
    {"/reset_prefix_cache", &Controls::reset_prefix_cache, &ControlTurns::broadcasts},
    {"/flush_cache", &Controls::reset_prefix_cache, &ControlTurns::broadcasts},
    {"/update_weight_version", &Controls::name_version, &ControlTurns::broadcasts},
    {"/sleep", &Controls::sleep},
    {"/release_memory_occupation", &Controls::release_memory},
    {"/wake_up", &Controls::wake_up},
    {"/resume_memory_occupation", &Controls::wake_up},
    {"/update_weights_from_disk", &Controls::update_from_disk},
    {"/v1/unload_lora_adapter", &Controls::remove_adapter}};

}  // namespace

Json describe_success(const Services& services) {
  const Engine& engine = services.engine;
  const bool is_updating = services.uploads.is_open() || services.broadcasts.is_open();
  const char* state = is_updating ? "updating" : state_of(engine);
  Json reply = Json::Object{{"success", true},
                            {"message", fmt::format("done; the engine's status is {}", state)},
                            {"status", state},
                            {"weight_version", engine.weight_version()}};
  if (const std::string commit = engine.model_commit(); !commit.empty())
    reply.set("model_commit", commit);
  return reply;
}

std::function<void()> give_up_with(const Exchange& exchange) {
  return [&exchange] {
    if (exchange.is_over()) throw HttpError(Status::kClientLeft, "the client has left");
  };
}

std::optional<std::string> read_version_name(Fields& fields, std::string_view key) {
  const Json& given = fields.take(key);
  std::optional<std::string> name = given.is_int() ? given.dump() : fields.text(key);
  if (name && name->size() > kMaxVersionNameBytes)
    fail<InvalidArgument>("{} may have at most {} bytes", key, kMaxVersionNameBytes);
  return name;
}

void add_control_routes(RouteTable& routes, Services& services, GenerationQueue& queue) {
  const auto controls = std::make_shared<Controls>(services);
  ControlTurns& turns = services.turns;
  Executor& pool = turns.calls();
  for (const auto& [path, call, lane] : kCalls) {
    routes.add_json("POST", path, Access::kControl, (turns.*lane)(),
                    std::bind_front(&Controls::run, controls, call));
  }
  // As SGLang's clients call it.
  routes.add_json("GET", "/flush_cache", Access::kControl, turns.broadcasts(),
                  std::bind_front(&Controls::run, controls, &Controls::reset_prefix_cache));
  routes.add_json("POST", "/v1/load_lora_adapter", Access::kControl, pool,
                  std::bind_front(&Controls::load_adapter, controls));
  routes.add_json("GET", "/weights/digest", Access::kClient, pool,
                  [controls](Fields& fields, const Exchange&) { return controls->digest(fields); });
  routes.add_json(
      "DELETE", "/weights", Access::kControl, turns.parts(),
      [controls](Fields& fields, const Exchange&) { return controls->abandon_upload(fields); });
  routes.add("PUT", "/weights", Access::kControl, [&turns, controls](const ExchangePtr& exchange) {
    const Json arguments = parse_arguments(exchange->head().target, "");
    reply_from(arguments["update_id"].is_null() ? turns.calls() : turns.parts(), exchange,
               [=] { return controls->upload(arguments, *exchange).dump(); });
  });
  routes.add_post("/abort_request", Access::kControl,
                  [&queue](const ExchangePtr& exchange, const BodyPtr& body) {
                    abort_requests(queue, *exchange, body->text);
                  });
}

}  // namespace lockstep::server
