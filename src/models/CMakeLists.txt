lockstep_module(models DEPENDS lockstep_layers)
