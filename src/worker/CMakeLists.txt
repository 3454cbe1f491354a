lockstep_module(worker DEPENDS lockstep_fields lockstep_grammar lockstep_image lockstep_models
                lockstep_sched lockstep_text)
