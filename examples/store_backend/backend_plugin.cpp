// A plugin that supplies only a backend: --backend store.

#include <lockstep/plugin/plugin.h>

#include "store_backend.h"

const lockstep::Plugin* lockstep_plugin() {
  static constexpr lockstep::BackendEntry kBackends[] = {{"store", make_store_backend}};
  static constexpr lockstep::Plugin kPlugin{.backends = kBackends};
  return &kPlugin;
}
