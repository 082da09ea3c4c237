"""The step types. `definition.step_definition.Step` maps each YAML key to one of them."""
