"""Exact inference under constraints that have an algorithm of their own: trees and assignments."""
