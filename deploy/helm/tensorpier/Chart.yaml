apiVersion: v2
name: tensorpier
description: Replicas of a tensorpier server, behind a gateway that keeps each tenant on one of them
type: application
version: 0.1.0
appVersion: 0.1.0
