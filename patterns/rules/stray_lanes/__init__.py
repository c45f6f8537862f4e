from fixed_inductor.patterns.rules.stray_lanes.rule import StrayLanes as StrayLanes
