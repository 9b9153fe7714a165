"""Adapters: which are loaded, how operators change that, and which are on the device."""
