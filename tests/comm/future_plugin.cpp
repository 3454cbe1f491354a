// A plugin that was built for a later version of the interface.

#include "lockstep/plugin/plugin.h"

const lockstep::Plugin* lockstep_plugin() {
  static constexpr lockstep::Plugin kPlugin{.interface_version =
                                                lockstep::kPluginInterfaceVersion + 1};
  return &kPlugin;
}
