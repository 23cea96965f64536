"""Installs and exports, with other tools on the far end."""
