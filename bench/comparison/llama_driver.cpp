// Gives llama.cpp the steps of a script, and prints the seconds of each. It samples nothing.
// llama_script.py writes the scripts, and llama_cpp.py builds this against the installed peer.
//
//   llama-driver MODEL SCRIPT THREADS SEQUENCES CONTEXT FLASH_ATTENTION KV_TYPE UNIFIED UBATCH
//
// A line of a script is one of these:
//   copy FROM TO     gives a sequence the KV of another
//   drop SEQUENCE    frees a sequence's KV
//   run CHUNK...     computes a batch; a chunk is SEQUENCE POSITION ROWS DRAWS
//   skip CHUNK...    takes that batch's room in the cache, and computes nothing

#include <llama-cpp.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

void require(bool is_done, const std::string& what) {
  if (!is_done) throw std::runtime_error("cannot " + what);
}

ggml_type type_named(const std::string& name) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_F32}) {
    if (name == ggml_type_name(type)) return type;
  }
  throw std::runtime_error("unknown KV type " + name);
}

llama_context_params read_params(const std::vector<std::string>& args) {
  llama_context_params params = llama_context_default_params();
  params.n_threads = params.n_threads_batch = std::stoi(args[3]);
  params.n_seq_max = params.n_outputs_max = std::stoi(args[4]);
  params.n_ctx = std::stoi(args[5]);
  params.flash_attn_type =
      args[6] == "1" ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  params.type_k = params.type_v = type_named(args[7]);
  params.kv_unified = args[8] == "1";
  params.n_batch = params.n_ubatch = std::stoi(args[9]);
  return params;
}

class Driver {
 public:
  Driver(const std::string& model, llama_context_params params, bool may_skip)
      : model_(llama_model_load_from_file(model.c_str(), llama_model_default_params())) {
    require(model_ != nullptr, "load " + model);
    vocabulary_ = llama_vocab_n_tokens(llama_model_get_vocab(model_.get()));
    if (may_skip) {
      // A graph ends at a node that the callback asks to see and then refuses.
      params.cb_eval = [](ggml_tensor* /*node*/, bool asks, void* skips) {
        return asks && *static_cast<bool*>(skips);
      };
      params.cb_eval_user_data = &skips_;
    }
    context_.reset(llama_init_from_model(model_.get(), params));
    require(context_ != nullptr, "make a context");
    batch_.reset(llama_batch_ext_init(context_.get()));
  }

  // Returns whether the line was a batch.
  bool follow(const std::string& line) {
    std::istringstream words(line);
    std::string verb;
    words >> verb;
    if (verb == "run" || verb == "skip") {
      skips_ = verb == "skip";
      compute(words);
      return true;
    }
    llama_memory_t memory = llama_get_memory(context_.get());
    llama_seq_id sequence = 0;
    llama_seq_id other = 0;
    if (verb == "copy" && words >> sequence >> other) {
      llama_memory_seq_cp(memory, sequence, other, -1, -1);
    } else {
      require(verb == "drop" && words >> sequence && llama_memory_seq_rm(memory, sequence, -1, -1),
              line);
    }
    return false;
  }

 private:
  void compute(std::istream& chunks) {
    llama_batch_ext_clear(batch_.get());
    llama_seq_id sequence = 0;
    llama_pos first = 0;
    int rows = 0;
    bool draws = false;
    while (chunks >> sequence >> first >> rows >> draws) {
      for (llama_pos position = first; position < first + rows; ++position) {
        const auto token = static_cast<llama_token>(random_() % vocabulary_);
        const int32_t row = llama_batch_ext_add_token(batch_.get(), sequence, token);
        require(row >= 0 && llama_batch_ext_set_pos(batch_.get(), row, &position), "add a row");
        if (draws && !skips_ && position == first + rows - 1)
          require(llama_batch_ext_set_output_logits(batch_.get(), row, true), "ask for logits");
      }
    }
    require(llama_process(context_.get(), LLAMA_PROCESS_TYPE_DECODE, batch_.get()) == 0,
            "compute a batch");
    llama_synchronize(context_.get());
  }

  llama_model_ptr model_;
  llama_context_ptr context_;
  llama_batch_ext_ptr batch_;
  std::minstd_rand random_;
  int vocabulary_ = 0;
  bool skips_ = false;
};

void run(const std::vector<std::string>& args) {
  require(args.size() == 10, "run without nine arguments");
  std::ifstream file(args[2]);
  require(file.is_open(), "open " + args[2]);
  std::vector<std::string> script;
  bool may_skip = false;
  for (std::string line; std::getline(file, line); script.push_back(line))
    may_skip = may_skip || line.starts_with("skip");

  llama_backend_init();
  Driver driver(args[1], read_params(args), may_skip);
  Clock::time_point start = Clock::now();
  for (const std::string& line : script) {
    if (!driver.follow(line)) continue;
    const std::chrono::duration<double> taken = Clock::now() - start;
    std::cout << "seconds " << taken.count() << '\n' << std::flush;
    start = Clock::now();
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run({argv, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
