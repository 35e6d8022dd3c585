"""Every `auto` and every refusal, decided before training starts."""
