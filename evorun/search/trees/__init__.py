"""The sigma-pi neural tree engine, which evolves one small formula per output."""
