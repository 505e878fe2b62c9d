"""What a study keeps: its record, its folder and its checkpoints."""
