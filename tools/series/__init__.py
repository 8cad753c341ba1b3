"""Generates and checks patches/. CONTRIBUTING.md describes the workflow."""
