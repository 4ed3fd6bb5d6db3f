"""The outputs of a run: its record, episode logs, videos, TensorBoard events and Visdom page."""
