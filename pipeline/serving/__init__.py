"""The formats that a trained model is exported to, and the measurements of an export."""
