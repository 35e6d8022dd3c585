"""A file for each option of the setting `model`. Nothing else names them; see `planning/model.py`."""
