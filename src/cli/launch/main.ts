#!/usr/bin/env node
import { runProgram } from './script.ts';

runProgram();
