"""MODUS: any modality to any other, on the unified model."""
