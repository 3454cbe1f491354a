#pragma once

#include <map>
#include <set>
#include <string>

#include "layers/lora.h"
#include "worker/update/adapter_config.h"

namespace lockstep::worker {

/// The places of an adapter's matrices on one rank. It takes no memory.
struct AdapterLayout {
  using Modules = std::set<std::string>;

  AdapterLayout(const AdapterConfig& config, const Modules& adapted, const layers::LoraSites& sites,
                const Platform& platform, const weights::Precision& base, Location start = {})
      : table(platform, base.for_adapters(), start) {
    for (const std::string& module : adapted) {
      modules[module] =
          sites.at(module).declare(table, module, config.rank(module), config.scale(module));
    }
  }

  weights::WeightTable table;
  std::map<std::string, std::vector<op::Linear::Adapter>> modules;  ///< For each part of a site.
};

}  // namespace lockstep::worker
