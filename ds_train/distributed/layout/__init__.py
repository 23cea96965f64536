"""How a run is laid out on its devices: what it needs of their memory, and what `auto` picks."""
