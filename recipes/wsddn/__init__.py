"""Weakly supervised detection (WSDDN): boxes from photos that have only tags."""
