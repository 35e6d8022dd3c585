"""Every `auto` and every refusal: what is known of a problem, and what follows from that and the settings."""
