import { runProgram } from './script.ts';

runProgram();
