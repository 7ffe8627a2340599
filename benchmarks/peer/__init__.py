"""kvbus and Dynamo's indexer side by side: make bench"""
