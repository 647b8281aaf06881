"""Whole training programs, drawn from a seed, with real DDP as the oracle: python -m tests.programs --help"""
